"""Scores the points of a sweep, and survives being killed."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from etils import epath

from edm_jax.evaluation import scoring
from edm_jax.evaluation.legacy_keys import ScoreKey, adopt_legacy_key, read_adopted_keys
from edm_jax.evaluation.scoring import Score
from edm_jax.evaluation.sweep_files import SCORE_LOGS, require_sweep_ownership, write_report
from edm_jax.evaluation.sweep_result import Point, SweepResult, folder_result
from edm_jax.runtime.cluster import is_first_process, on_first_process
from edm_jax.runtime.files import append_line, check_version, read_lines
from edm_jax.runtime.ownership import list_matches
from edm_jax.runtime.progress import say
from edm_jax.runtime.workdirs import exclusive

# The first version of a score whose key covers all custom code.
_KEY_VERSION = 3


class Trial(NamedTuple):
    point: Point
    # How long its model was trained.
    images: int = 0
    # None if another job is to score it.
    score: Callable[[], Score] | None = None


def _finished(folder: epath.Path) -> dict[str, dict[str, Any]]:
    """The results of all jobs so far, by key."""
    records: dict[str, dict[str, Any]] = {}
    adopted_keys = read_adopted_keys(folder)
    for path in list_matches(folder, [SCORE_LOGS]):
        for record in read_lines(path):
            check_version(path, record["version"], scoring.VERSION)
            key = adopted_keys.get(record["key"], record["key"]) if record["version"] < _KEY_VERSION else record["key"]
            # Version 1 had no further metrics, and no precision.
            records[key] = {"metrics": {}, "computed_in": None} | record
    return records


def _adopt_legacy_score(directory: epath.Path, key: str, legacy_keys: set[str]) -> bool:
    if not (legacy_keys and isinstance(key, ScoreKey)):
        return False
    candidates = sorted(legacy_keys.intersection(key.get_legacy_keys()))
    return bool(on_first_process(lambda: any(adopt_legacy_key(directory, each, key) for each in candidates)))


def _find_stored_key(directory: epath.Path, key: str, stored_keys: set[str], legacy_keys: set[str]) -> str | None:
    """Returns `key`, or else its fallback key, if `directory` has a score for it."""
    for candidate in (key, key.fallback_key if isinstance(key, ScoreKey) else None):
        if candidate and (candidate in stored_keys or _adopt_legacy_score(directory, candidate, legacy_keys)):
            return candidate
    return None


def run_sweep(trials: Iterable[Trial], folder: epath.Path, job: int) -> SweepResult:
    """Scores those that are not yet in `folder`, and reports on all. Each trial is made only when it is reached."""
    points: list[Point] = []
    with exclusive(folder, f"sweep job {job}", require_sweep_ownership):
        versions = on_first_process(lambda: {key: record["version"] for key, record in _finished(folder).items()})
        done, legacy_keys = set(versions), {key for key, version in versions.items() if version < _KEY_VERSION}
        fallback_count = 0
        for point, images, make_score in trials:
            stored_key = _find_stored_key(folder, point.key, done, legacy_keys)
            points.append(point._replace(key=stored_key or point.key))
            fallback_count += points[-1].key != point.key
            if stored_key or make_score is None:
                continue
            score = make_score()
            if is_first_process():
                score.save_pictures(folder / "pictures", f"-{point.key}")
                record = {"key": point.key, "axes": point.axes, "images": images, **score.record()}
                append_line(folder / f"results-{job}.jsonl", record | {"validation_loss": point.validation_loss})
            done.add(point.key)
            say(f"[{len(points)}] {point}: {score}")
        if fallback_count:
            say(
                f"{fallback_count} of {len(points)} scores were already stored in a wider precision than float16, and "
                "are reused: see `computed_in` in results.csv. Set `precision` to score all points in one."
            )
        records = on_first_process(lambda: _finished(folder))
        result = SweepResult.of(points, records)
        on_first_process(lambda: write_report(result, folder_result(points, records), folder))
    return result
