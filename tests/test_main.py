import os
import platform
import re
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import edm_jax as edm
from edm_jax.cli.request import parse_request, parse_seeds
from edm_jax.main import main
from edm_jax.settings.table import SETTINGS, describe_settings, flatten
from scripts.write_reference import reference
from tests.helpers import ROOT, as_flags, cli, finish, start


def python(code):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--config=dmeo", "Did you mean demo"),
        ("--config=demo --config.train.bacth=3", "Did you mean train.batch"),
        ("--config=demo --config.steps=3", "Did you mean sampler.steps"),
        ("--config=demo --steps=3", "Did you mean --config.sampler.steps"),
        ("--config=demo --config.train.batch=1.5", "train.batch must be a whole number"),
        ("--config=demo --config.train.learning_rate=nan", "must be a number from 0"),
        ("--config=demo --config.train.batch", "needs a value"),
        ("--config=demo --config.sampler.solver=ddim", "one of heun"),
        ("--config=demo --config.sampler.sigma_min=9 --config.sampler.sigma_max=1", "must not exceed"),
        ("--config=demo --seeds=1", "no use in --mode=train"),
        ("--config=demo:big", "has no variants"),
        ("--config=ablation:G-vp", "A-vp to F-vp"),
        ("--config=ffhq --workdir={tmp}", "No data is set"),
        ("--mode=sampel", "should be one of"),
        ("--mode=sample", "needs --model"),
        ("--mode=sample --model=x --seeds=5-2", "--seeds must look like"),
        ("--mode=sample --model=x --seeds=0-4000000000", "limit"),
        ("--mode=prepare --out={tmp} --config.train.batch=8", "train.batch has no effect"),
        ("--mode=edit --model=x --images=x --sigma=1 --config.sampler.sigma_max=2", "--sigma replaces"),
        ("--mode=sample --model={tmp}/nowhere", "does not exist"),
        ("sample", "is not a flag"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message, capsys, tmp_path):
    assert main(arguments.format(tmp=tmp_path).split()) == 1
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1


def test_a_broken_config_file_is_named_with_its_line(tmp_path):
    (tmp_path / "mine.py").write_text("def get_config():\n    return {'seed': oops}\n")
    result = finish(start(f"--config={tmp_path / 'mine.py'}"))
    assert result.returncode == 1 and "mine.py, line 2: NameError" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc has the setting.")
@pytest.mark.parametrize(
    ("program", "own", "expected"),
    [
        (["-m", "edm_jax.main"], {}, "glibc.malloc.hugetlb=1"),
        (["-m", "edm_jax.main"], {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=0"}, "glibc.malloc.hugetlb=0"),
        (["-c", "from edm_jax.main import main; main()"], {}, "None"),
    ],
)
def test_only_the_command_line_restarts_for_huge_pages_and_reads_its_config_once(program, own, expected, tmp_path):
    (tmp_path / "my config.py").write_text("import os\nprint(os.environ.get('GLIBC_TUNABLES'))\n")
    environment = {name: value for name, value in os.environ.items() if name != "GLIBC_TUNABLES"} | own
    command = [sys.executable, *program, f"--config={tmp_path / 'my config.py'}"]
    assert subprocess.run(command, env=environment, capture_output=True, text=True).stdout == f"{expected}\n"


def test_help_and_bad_settings_do_not_wait_for_jax():
    assert "--seeds" in cli("--help").stdout
    python(
        "import sys; from edm_jax.main import main\n"
        "assert main(['--help']) == 0 and main(['--config=cifar', '--config.seed=x']) == 1\n"
        "assert 'jax' not in sys.modules"
    )


def test_importing_changes_no_state_and_loads_nothing_heavy():
    python(
        "import os, sys, jax; before = dict(os.environ), dict(jax.config.values)\n"
        "from edm_jax import *\n"
        "assert all(jax.config.values[key] == value for key, value in before[1].items()) and dict(os.environ) == before[0]\n"
        "jax.config.update('jax_num_cpu_devices', 3); assert jax.device_count() == 3\n"
        "assert not {'orbax.checkpoint', 'tensorflow_datasets', 'tensorflow', 'torch'} & set(sys.modules)"
    )


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(0, 5)), min_size=1), st.sampled_from([",", ", ", " "]))
def test_seed_lists_mean_what_they_say(ranges, separator):
    text = separator.join(f"{first}-{first + more}" if more else str(first) for first, more in ranges)
    assert sorted(parse_seeds(text)) == sorted({first + i for first, more in ranges for i in range(more + 1)})


def test_every_setting_can_be_given_as_a_flag():
    config = edm.preset("imagenet")
    assert edm.make_config(parse_request(["--config=demo", *as_flags(flatten(config))]).settings) == config
    settings = parse_request(["--config=demo", "--config.train.images", "1e6", "--config.train.flip"]).settings
    assert (settings["train.images"], settings["train.flip"]) == (10**6, True)


def test_the_docs_list_todays_settings_and_names_and_use_no_others():
    assert describe_settings() in (ROOT / "docs/settings.md").read_text(), "Run `make docs`."
    assert reference() == (ROOT / "docs/reference.md").read_text(), "Run `make docs`."
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        assert set(re.findall(r"--config\.([a-z_.0-9]+)=", page.read_text())) <= set(SETTINGS), page
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), f"{page} links to {target}"
