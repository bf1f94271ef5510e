"""The file to which `--mode=evaluate` appends its result, and the figures beside it."""

import glob
from collections.abc import Iterable

from etils import epath

from edm_jax.errors import UserError
from edm_jax.evaluation.score_files import is_score_log, require_image_ownership
from edm_jax.evaluation.scoring import Score
from edm_jax.runtime.files import append_line
from edm_jax.runtime.ownership import require_ownership
from edm_jax.runtime.workdirs import SCORE_IMAGES


def _get_image_suffix(path: epath.Path) -> str:
    return "" if path.stem == "scores" else f"-{path.stem}"


def check_scores_path(path: epath.Path, image_names: Iterable[str] = SCORE_IMAGES) -> None:
    if path.suffix != ".jsonl" or path.is_dir():
        raise UserError(f"Scores are added to a JSON Lines file, so --out must be a file ending in .jsonl, not {path}.")
    remedy = "Choose another --out."
    require_ownership(path.parent, [glob.escape(path.name)], is_score_log, description="a score log", remedy=remedy)
    require_image_ownership(path.parent, image_names, _get_image_suffix(path))


def write_score(path: epath.Path, score: Score, extra_fields: dict[str, int]) -> None:
    # The names of a custom metric's images are known only now.
    check_scores_path(path, score.pictures)
    append_line(path, extra_fields | score.record())
    score.save_pictures(path.parent, _get_image_suffix(path))
