"""Finding and running config files."""

import inspect
import os
import runpy
import sys
import traceback
from pathlib import Path

from ml_collections import ConfigDict

from edm_jax.errors import UserError, suggestion
from edm_jax.settings.config import make_config, merge_overrides, section, with_origin
from edm_jax.settings.stated import Config, Origin

# A wheel carries configs/ inside the package; in a checkout it lies beside it.
_PACKAGE = Path(__file__).parents[1]
_FOLDER = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def preset_names() -> list[str]:
    return sorted(path.relative_to(_FOLDER).with_suffix("").as_posix() for path in _FOLDER.rglob("*.py"))


def _locate(spec: str) -> tuple[Path, str]:
    """The file and the variant that NAME[:VARIANT] or FILE[:VARIANT] stands for."""
    name, _, variant = (spec, "", "") if spec.endswith(".py") else spec.partition(":")
    if name.endswith(".py") and Path(name).expanduser().is_file():
        return Path(name).expanduser(), variant
    shipped = name.removeprefix("configs/").removesuffix(".py") if name.startswith("configs/") else name
    if shipped not in preset_names():
        raise UserError(
            f"{name} is neither a .py config file nor a preset.{suggestion(Path(name).stem, preset_names())} "
            f"The presets are {', '.join(preset_names())}."
        )
    return _FOLDER / f"{shipped}.py", variant


def _is_shipped(path: Path) -> bool:
    return path.resolve().is_relative_to(_FOLDER.resolve())


def run_name(spec: str) -> str:
    """The name of the default workdir for a config."""
    path, variant = _locate(spec)
    return f"{path.stem}-{variant}" if variant else path.stem


def read_config(name: str | os.PathLike[str]) -> tuple[ConfigDict, bool]:
    """Just the settings that a config file states, checked, and whether it is a whole config from `make_config`."""
    path, variant = _locate(os.fspath(name))
    # As for a script, so that it can import the modules beside it.
    sys.path.append(beside := str(path.resolve().parent))
    try:
        get_config = runpy.run_path(str(path)).get("get_config")
        if get_config is None:
            raise UserError(f"{path} must define get_config().")
        if variant and not inspect.signature(get_config).parameters:
            raise UserError(f"{path.stem} has no variants; leave out ':{variant}'.")
        config = get_config(variant) if variant else get_config()
        overrides = merge_overrides(config)
        if _is_shipped(path):
            # A sweep preset exists for its `sweep.*` settings, so those are reported outside a sweep.
            overrides = merge_overrides(with_origin(overrides, Origin.INHERITED), section(overrides, "sweep."))
        return overrides, isinstance(config, Config)
    except UserError:
        raise
    except Exception as error:
        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        place = f"{path}, line {lines[-1]}" if lines else str(path)
        raise UserError(f"{place}: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(beside)


def preset(name: str | os.PathLike[str]) -> ConfigDict:
    """All settings, as given by a shipped preset or by a Python file that defines `get_config()`.

    Text after a colon is passed to `get_config`, as in `ablation:C-ve`.
    """
    return make_config(read_config(name)[0])
