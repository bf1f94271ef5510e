"""The command line, parsed and checked without importing JAX."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Any

from absl import flags
from ml_collections import ConfigDict

from edm_jax.errors import UserError, suggestion
from edm_jax.limits import MAX_SEED, MAX_SEEDS, MAX_TUNED_EVALUATIONS
from edm_jax.settings.config import as_arguments, merge_overrides
from edm_jax.settings.presets import preset_names, read_config, run_name
from edm_jax.settings.table import SETTINGS, checked

_TASK = ("seeds", "members", "label", "condition", "out")
# For each mode: the flags that it needs ("a|b" is either), and the others that it takes besides --config.
_MODES = {
    "train": (("config|model",), ("workdir",)),
    "distill": (("model",), ("workdir",)),
    "sample": (("model",), (*_TASK, "noise")),
    "evaluate": (("model|images",), ("out",)),
    "sweep": (("config|model",), ("out",)),
    "tune": (("model",), ("evaluations", "out")),
    "export": (("model", "out"), ()),
    "prepare": (("out",), ()),
    "inpaint": (("model", "images"), (*_TASK, "mask")),
    "upscale": (("model", "images"), _TASK),
    "edit": (("model", "images", "sigma"), _TASK),
    "invert": (("model", "images"), _TASK),
    "likelihood": (("model", "images"), _TASK[:-1]),
}


def _taken(mode: str) -> list[str]:
    needed, optional = _MODES[mode]
    return ["mode", "config", *"|".join(needed).split("|"), *optional]


def _flags() -> flags.FlagValues:
    """A set of our own: absl's global one holds every imported library's flags too."""
    values = flags.FlagValues()

    def text(name: str, meaning: str) -> None:
        flags.DEFINE_string(name, None, meaning, flag_values=values)

    flags.DEFINE_enum("mode", "train", list(_MODES), "What to do.", flag_values=values)
    text("config", f"A config file, or a preset: {', '.join(preset_names())}.")
    text(
        "workdir",
        "Where a run lives. By default runs/CONFIG, or for distilling the folder distilled in the model's run.",
    )
    flags.DEFINE_multi_string(
        "model",
        None,
        "A run, a model folder, a diffusers folder, an NVIDIA .pkl or its URL, or hf:OWNER/NAME. Training fine-tunes it. Only a sweep takes several",
        flag_values=values,
    )
    text(
        "seeds",
        "The seeds to sample, such as 1,5,10-19. By default 0-63, or one for each input. Several inputs share them equally.",
    )
    flags.DEFINE_integer(
        "members", None, "In place of --seeds: how many samples each input gets.", 1, MAX_SEEDS, flag_values=values
    )
    text(
        "label",
        "The class to sample, by name, or by number if none is called by one. By default each seed draws its own.",
    )
    text("condition", "For a model of pairs: the file or folder to condition on, or a vector such as 0.5,7.")
    text("noise", "A folder that --mode=invert wrote, or a .npy file, to start from in place of the seeds' noise.")
    text("images", "An image, a folder, or a file of examples: to work on, or to score in place of a model.")
    text(
        "mask",
        "An image that is white, or drawn on a transparent layer, where --mode=inpaint paints, or a folder with one for each image. By default, the missing values of arrays.",
    )
    flags.DEFINE_float(
        "sigma",
        None,
        "The noise that --mode=edit adds: 0.1 changes little, 5 much.",
        lower_bound=1e-9,
        flag_values=values,
    )
    text(
        "out",
        "The folder for samples (by default out), a sweep, an export or prepared data, or the file for scores or for a tuned sampler.",
    )
    flags.DEFINE_integer(
        "evaluations",
        10,
        "A tuned sampler's budget.",
        lower_bound=1,
        upper_bound=MAX_TUNED_EVALUATIONS,
        flag_values=values,
    )
    return values


def describe_flags() -> str:
    return str(_flags().module_help(__name__)).replace(f"\n{__name__}:\n", "")


@dataclasses.dataclass(frozen=True)
class Request:
    # The flags' values, as attributes.
    flags: Any
    # The --config.NAME flags.
    overrides: dict[str, Any]
    seeds: Sequence[int] | None

    @property
    def model(self) -> str | None:
        return self.flags.model[0] if self.flags.model else None

    @functools.cached_property
    def _file(self) -> tuple[ConfigDict | None, bool]:
        """Read only now that JAX is set up, as a user's own objects may compute."""
        return read_config(self.flags.config) if self.flags.config else (None, False)

    @property
    def settings(self) -> ConfigDict:
        """What the config file states, and over it the flags."""
        return merge_overrides(self._file[0], as_arguments(self.overrides))

    @property
    def is_whole(self) -> bool:
        """Whether the config is a whole one, as the presets for training are, or only some settings."""
        return self._file[1]


def parse_seeds(text: str) -> Sequence[int]:
    """Ranges include both ends. A seed that is given twice counts once."""
    ranges = []
    for part in re.sub(r"\s*[-–]\s*", "-", text).replace(",", " ").split() or [""]:
        match = re.fullmatch(r"(\d{1,10})(?:-(\d{1,10}))?", part)
        first, last = (int(match[1]), int(match[2] or match[1])) if match else (1, 0)
        if not first <= last <= MAX_SEED:
            raise UserError(f"--seeds must look like 0-63 or 1,5,10-19, with seeds up to {MAX_SEED}, not {text!r}.")
        ranges.append(range(first, last + 1))
    if sum(map(len, ranges)) > MAX_SEEDS:
        raise UserError(f"--seeds names more than {MAX_SEEDS:,} seeds, which is the limit.")
    return ranges[0] if len(ranges) == 1 else list(dict.fromkeys(seed for seeds in ranges for seed in seeds))


def split_overrides(arguments: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    overrides, rest, waiting = {}, [], list(arguments)
    while waiting:
        argument = waiting.pop(0)
        if not argument.startswith("--config."):
            rest.append(argument)
            continue
        key, equals, value = argument.removeprefix("--config.").partition("=")
        if not equals and waiting and not waiting[0].startswith("--"):
            value = waiting.pop(0)
        elif not equals and key in SETTINGS:
            if not isinstance(SETTINGS[key].default, bool):
                raise UserError(f"{argument} needs a value: {SETTINGS[key].expected}.")
            value = "true"
        overrides[key] = checked(key, value)
    return overrides, rest


def _parse_flags(arguments: list[str]) -> Any:
    values = _flags()
    try:
        stray = values(["edm-jax", *arguments])[1:]
    except flags.UnrecognizedFlagError as error:
        known = [*(f"--{name}" for name in values), *(f"--config.{key}" for key in SETTINGS)]
        hint = suggestion(error.flagname, known) or " --help lists them."
        raise UserError(f"There is no flag --{error.flagname}.{hint}") from None
    except flags.Error as error:
        raise UserError(f"{error}.") from None
    if stray:
        raise UserError(f"{stray[0]!r} is not a flag. Flags look like --mode=sample or --config=demo.")
    if unused := [name for name in values if values[name].present and name not in _taken(values.mode)]:
        modes = [mode for mode in _MODES if unused[0] in _taken(mode)]
        raise UserError(f"--{unused[0]} has no use in --mode={values.mode}. It is for --mode={' or '.join(modes)}.")
    for either in _MODES[values.mode][0]:
        if not any(values[name].value for name in either.split("|")):
            raise UserError(f"--mode={values.mode} needs --{either.replace('|', ' or --')}.")
    return values


def parse_request(arguments: Sequence[str]) -> Request:
    overrides, rest = split_overrides(arguments)
    values = _parse_flags(rest)
    if values.mode == "evaluate" and values.model and values.images:
        raise UserError("Give --model or --images, not both.")
    if len(values.model or ()) > 1 and values.mode != "sweep":
        raise UserError(f"--mode={values.mode} takes one --model. Only a sweep takes several.")
    if values.config:
        run_name(values.config)  # A mistyped name does not wait for JAX either.
    if values.sigma:
        if "sampler.sigma_max" in overrides:
            raise UserError("--sigma replaces sampler.sigma_max. Give only --sigma.")
        overrides["sampler.sigma_max"] = checked("sampler.sigma_max", values.sigma)
    return Request(values, overrides, None if values.seeds is None else parse_seeds(values.seeds))
