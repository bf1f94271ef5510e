"""What happens before the first step: compilation, its options and its report."""

import threading
import time

import jax
import pytest

from edm_jax.runtime import progress
from edm_jax.runtime.files import read_lines
from edm_jax.training import meter
from edm_jax.training.stepper import Stepper
from tests.gaussian import train_briefly
from tests.helpers import normal

DATA, SETTINGS = normal(16, 8, 8, 1), {"train": {"images": 32, "log_every": 16}}


def test_only_a_long_compilation_is_reported(monkeypatch):
    messages, was_repeated = [], threading.Event()
    monkeypatch.setattr(progress, "say", lambda text: messages.append(text) or (messages[1:] and was_repeated.set()))
    with progress.report_compilation("a cached program"):
        pass
    monkeypatch.setattr(progress, "_COMPILATION_REPORT_DELAY", 0)
    monkeypatch.setattr(progress, "_LOG_INTERVAL", 0.01)
    with progress.report_compilation("the train step"):
        assert was_repeated.wait(60)
    assert messages[0] == "Compiling the train step."
    assert messages[1].startswith("Still compiling the train step, after")


def test_rates_exclude_compilation(tmp_path, monkeypatch):
    events, monotonic, compile_step, make_bar = [], time.monotonic, Stepper.compile, meter.progress_bar
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 1000 * events.count("compiled"))
    monkeypatch.setattr(Stepper, "compile", lambda *arguments: compile_step(*arguments) or events.append("compiled"))
    monkeypatch.setattr(meter, "progress_bar", lambda *arguments: events.append(arguments) or make_bar(*arguments))
    train_briefly(DATA, tmp_path, SETTINGS)
    assert events == ["compiled", ("Training", 32, 8)]
    assert read_lines(tmp_path / "metrics.jsonl")[-1]["seconds"] < 1000


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_the_step_is_compiled_once_with_the_options_of_train_deterministic(
    tmp_path, monkeypatch, caplog, is_deterministic
):
    options, compile_program = [], jax.stages.Lowered.compile
    monkeypatch.setattr(
        jax.stages.Lowered, "compile", lambda self, given: options.append(given) or compile_program(self, given)
    )
    with jax.log_compiles():
        train_briefly(DATA, tmp_path, {"train": SETTINGS["train"] | {"deterministic": is_deterministic}})
    assert options == [{"xla_gpu_exclude_nondeterministic_ops": True} if is_deterministic else None]
    compilations = [line for line in caplog.messages if line.startswith("Finished XLA compilation")]
    assert sum("_fun" in line or "train_step" in line for line in compilations) == 1
