PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PRESETS ?= demo
# Huge pages, as the command line uses.
export GLIBC_TUNABLES ?= glibc.malloc.hugetlb=1
# uv installs no bytecode. Unless Python may cache it, every process compiles its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-parity test-all compile-gpus lint benchmark figures docs

demo: $(VENV)/.base
	$(BIN)/python -m edm_jax.main --config=demo

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist worksteal

test-slow: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist worksteal -m slow

test-parity: $(VENV)/.dev $(VENV)/.peers
	$(BIN)/python -m pytest -n 2 --dist worksteal -m parity

# All three in one run, which shares their imports, fixtures and traces.
test-all: $(VENV)/.dev $(VENV)/.peers
	$(BIN)/python -m pytest -n 2 --dist worksteal -m '' --durations=60

compile-gpus: $(VENV)/cuda/.done
	PYTHONPATH=$(VENV)/cuda $(BIN)/python -m benchmarks.cards $(PRESETS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/shellcheck launch/*.sh .ci/run

benchmark: $(VENV)/.peers
	$(BIN)/python -m benchmarks.compare $(CASES)

figures: $(VENV)/.base
	$(BIN)/python scripts/draw_figures.py

docs: $(VENV)/.base
	sed '/^| setting /,$$d' docs/settings.md > docs/settings.new
	$(BIN)/python -m edm_jax.main --settings >> docs/settings.new
	mv docs/settings.new docs/settings.md
	$(BIN)/python scripts/write_reference.py > docs/reference.md

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(BIN)/uv: | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv

$(VENV)/.dev $(VENV)/.peers: $(VENV)/.%: setup.cfg | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable '.[$*]'
	touch $@

# Apart from the rest, as JAX looks for a GPU wherever it finds this plugin.
$(VENV)/cuda/.done: $(VENV)/.dev
	$(BIN)/uv pip install --quiet --python $(BIN)/python --target $(@D) \
		"jax-cuda13-plugin[with-cuda]==$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)')"
	touch $@
