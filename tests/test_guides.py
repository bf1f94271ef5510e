"""Runs the commands and the code in the guides, on small data and with a small network."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import edm_jax as edm
from edm_jax.config import make_config
from edm_jax.main import main
from edm_jax.settings.config import section
from tests.helpers import ROOT, as_flags, write_images

pytestmark = pytest.mark.slow

TRAINING = {
    "network.channels": 4,
    "network.multipliers": 1,
    "network.blocks": 1,
    "train.images": 16,
    "train.batch": 8,
    "train.snapshot_every": 8,
    "train.preview_images": 0,
}
SAMPLING = {"sampler.steps": 3, "evaluate.samples": 4}
# These guides sample and score most often, and attention takes time with the fourth power of the resolution.
RESOLUTIONS = {"conditioning": 16, "ideas": 8}


@pytest.mark.parametrize(
    "guide", ["photographs", pytest.param("arrays", marks=pytest.mark.parity), "conditioning", "ideas"]
)
def test_a_guide_runs_from_top_to_bottom(guide, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("photos", "sketches"):
        write_images(tmp_path / name, 4, size=(40, 50))
    Image.new("RGB", (70, 50), "teal").save("photo.jpg")
    Image.new("RGB", (8, 8), "teal").save("small.png")
    Image.fromarray(np.eye(50, 70, dtype=bool)).save("mask.png")
    preset, training = edm.preset, TRAINING | ({"data.resolution": RESOLUTIONS[guide]} if guide in RESOLUTIONS else {})
    monkeypatch.setattr(edm, "preset", lambda name: make_config(preset(name), training, SAMPLING))

    blocks, names = re.findall(r"```(sh|python)\n(.*?)```", (ROOT / f"docs/{guide}.md").read_text(), re.DOTALL), {}
    assert len(blocks) >= 3
    for language, block in blocks:
        if file := re.match(r"# (\w+\.py)\n", block):
            Path(file[1]).write_text(block)
            continue
        if language == "python":
            exec(block, names)
            continue
        for line in block.replace("\\\n", " ").splitlines():
            program, *arguments = shlex.split(line, comments=True)
            if program == "pip":
                continue
            small = training | SAMPLING if "--model" not in line else section(SAMPLING, "sampler.")
            if re.search("--mode=(evaluate|sweep)", line):
                small |= SAMPLING
            elif "--mode=prepare" in line:
                small = {}
            assert program == "edm-jax" and main([*arguments, *as_flags(small)]) == 0, line
    if guide == "ideas":
        ours, printed = Path("table/summary.md").read_text(), (ROOT / "docs/ideas.md").read_text()
        assert ours.splitlines()[0].replace("(4 samples", "(500 samples") in printed
        assert [line.split(" | ")[0] for line in ours.splitlines()[2:]] == ["| baseline", "| Huber"]
