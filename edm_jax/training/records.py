"""run.json: what a workdir was started with, so that another run cannot resume into it, and what has trained it."""

import contextlib
import dataclasses
import json
from typing import Any

from etils import epath

from edm_jax.data.dataset import Dataset
from edm_jax.errors import UserError
from edm_jax.models.backbones import is_backbone_edited
from edm_jax.models.descriptions import probes_agree
from edm_jax.models.folder import DESCRIPTION
from edm_jax.runtime.files import changed_keys, read_record, write_record
from edm_jax.runtime.progress import say

VERSION = 6
MODEL_STILL_OPENS = "The run's model still opens: to go on from it, give it as --model with a new workdir."


@dataclasses.dataclass(frozen=True)
class RunRecord:
    identity: dict[str, Any]
    # The settings of the latest steps, and for each earlier stretch its end and the values that it had instead.
    config: dict[str, Any]
    history: list[dict[str, Any]]
    classes: list[str] | None
    # By what they are of: values that a user's own code gave, which it must give again.
    probes: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    # The version of this record when the run began. Version 1 read some sources otherwise, and took a backbone as given.
    # Before version 3, a network inside a user's own did not project its weights. Before version 5, `ddpm` and `adm`
    # did not have diffusers' groups and labels.
    first_version: int = VERSION
    # Of a custom backbone, from version 6.
    backbone_code: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def predates_alignment(self) -> bool:
        """Whether the run began when sources were paired by position, and uncertain layouts were guessed."""
        return self.first_version < 6

    def write(self, workdir: epath.Path) -> None:
        write_record(workdir / "run.json", "run", VERSION, dataclasses.asdict(self))


def _from_version_1(workdir: epath.Path, fields: dict[str, Any]) -> RunRecord:
    classes = None
    with contextlib.suppress(OSError, ValueError, KeyError):
        classes = json.loads((workdir / "model" / DESCRIPTION).read_bytes())["data"]["class_names"]
    return RunRecord(fields["identity"], fields["config"], [], classes, first_version=1)


def earlier_run(workdir: epath.Path, has_checkpoints: bool) -> RunRecord | None:
    """The record of the run to resume, if there is one."""
    if not (workdir / "run.json").exists():
        return None
    if not has_checkpoints:
        if (workdir / "model").exists():
            raise UserError(
                f"{workdir} has a model but no checkpoints, and starting again would overwrite it. To go on "
                "from it, give it as --model with a new workdir."
            )
        return None
    fields = read_record(workdir / "run.json", "run", VERSION)
    version = fields.pop("version")
    if version < 3:
        fields["identity"] |= {"diffusion.objective": "denoising"}
    if version < 4:
        plain = {"data.crop": 0, "periodic axes (data.periodic)": [], "means of cells (data.anomalies)": False}
        fields["identity"] |= plain
    if version < 5:
        fields["identity"] |= {"VAE (data.codec)": None}
    return _from_version_1(workdir, fields) if version == 1 else RunRecord(**fields)


def check_resumable(workdir: epath.Path, earlier: RunRecord, record: RunRecord, dataset: Dataset) -> None:
    old, new = earlier.identity, record.identity
    changed = changed_keys(old, new)
    conflicts = [f"{key} {old[key]}, not {new[key]}" for key in changed]
    for what, values in record.probes.items():
        if not probes_agree(earlier.probes.get(what, values), values):
            conflicts.append(f"another {what}, which gives other values")
    if not conflicts and is_backbone_edited(earlier.backbone_code, record.backbone_code):
        conflicts.append("a backbone whose code has since been edited")
    if not conflicts:
        return
    remedy = "Resume it as it was, or choose another workdir."
    if earlier.predates_alignment and "data with fingerprint" in changed and dataset.remarks:
        remedy = (
            "If the data is unchanged, the release that started the run misread such data. "
            f"Now: {dataset.remarks} {MODEL_STILL_OPENS}"
        )
    raise UserError(f"{workdir} holds a run with {'; '.join(conflicts[:3])}. Nothing was changed. {remedy}")


def continued(earlier: RunRecord, record: RunRecord, images: int) -> RunRecord:
    """The record of a run that takes further steps from `images`, perhaps with other settings."""
    changed = [key for key in changed_keys(earlier.config, record.config) if not key.startswith("sweep.")]
    before = {key: earlier.config[key] for key in changed}
    for key, value in before.items():
        say(f"Changed since the run last started: it had {key} {value}, not {record.config[key]}.")
    history = earlier.history + ([{"until_images": images, "settings": before}] if before else [])
    return dataclasses.replace(record, history=history, first_version=earlier.first_version)
