"""`sweep`: the trials for every model, run, snapshot, sampler and range of seeds that the settings list."""

import collections
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
from etils import epath
from jax import Array
from ml_collections import ConfigDict

from edm_jax.data.opening import Data, absolute_source
from edm_jax.data.space import DataSpace
from edm_jax.errors import UserError
from edm_jax.evaluation.ensemble_scoring import EnsembleScorer
from edm_jax.evaluation.metrics import Metric
from edm_jax.evaluation.scoring import Score, Scorer
from edm_jax.evaluation.sweep import Trial, run_sweep
from edm_jax.evaluation.sweep_result import Point, SweepResult, label_of
from edm_jax.inference.inputs import checked_seeds
from edm_jax.models.folder import images_seen_by, run_of
from edm_jax.models.model import Model
from edm_jax.runtime.cluster import first_then_all, on_first_process
from edm_jax.runtime.files import PathLike, as_path, read_lines
from edm_jax.runtime.progress import say
from edm_jax.settings.config import (
    Settings,
    added_to,
    as_arguments,
    drop_none,
    filled_in,
    make_config,
    merge_overrides,
    override_model_config,
    section,
)
from edm_jax.settings.data import named_validation, training_data
from edm_jax.settings.latents import with_codec
from edm_jax.settings.models import configured, load_like, load_with
from edm_jax.settings.sampling import sampling_from
from edm_jax.settings.scoring import get_scoring_usage, scorer_from, scores_ensembles, seeds_from
from edm_jax.settings.stated import stated
from edm_jax.settings.sweep_keys import get_workdir, score_key
from edm_jax.settings.sweep_plan import (
    Combination,
    check_size,
    planned_runs,
    planned_samplers,
    planned_snapshots,
    told_apart,
)
from edm_jax.settings.sweep_reference import has_same_reference, require_held_out
from edm_jax.settings.sweep_usage import SweepUsage
from edm_jax.settings.training import check_same_structure, inherited_settings, prepare_training_config, run_training
from edm_jax.settings.training_usage import get_training_usage
from edm_jax.settings.usage import Exclusion, apply_exclusions

Source: TypeAlias = PathLike | Model
Models: TypeAlias = Source | Sequence[Source] | Mapping[str, Source] | None

# The sweep scores each run itself, and these samplers need a finished one.
_WHILE_TRAINING = {"evaluate": {"every": 0, "after_training": False}, "sampler": {"ema": 0, "tuned": ""}}


def _validation_loss(model: Model) -> float | None:
    def logged() -> float | None:
        lines = read_lines(run_of(model.folder) / "metrics.jsonl") if model.folder else []
        return next((line.get("validation_loss") for line in lines if line["images"] == model.images_seen), None)

    return on_first_process(logged)


def _named(models: Models) -> dict[str, Source]:
    """A path is its own name, and a model has that of its run or folder."""
    if isinstance(models, Mapping):
        return dict(models)
    sources = [models] if isinstance(models, str | os.PathLike | Model) else list(models or ())

    def name(source: Source) -> str:
        if not isinstance(source, Model):
            return os.fspath(source)
        if source.folder is None:
            return source.fingerprint
        return (run_of(source.folder) if source.folder.name == "model" else source.folder).name

    return dict(zip(told_apart(list(map(name, sources))), sources, strict=True))


def _get_data_key(config: ConfigDict) -> tuple[Any, ...]:
    return tuple(section(config, "data.").items())


class _Candidate(NamedTuple):
    """A stored model, or a run that is yet to be trained."""

    name: str
    # Its own settings, before the sweep's are applied.
    config: ConfigDict
    run: Combination
    space: DataSpace


class _Trials:
    """Making this finds every mistake that it can, now and not hours in. Models are opened one at a time."""

    def __init__(
        self, models: Models, overrides: ConfigDict, folder: epath.Path, data: Data | None, validation: Data | None
    ) -> None:
        given = stated(overrides)
        self._sources, self._given, self._folder = _named(models), given, folder
        self._overrides, self._data, self._validation = overrides, data, validation
        self._shows_models = len(self._sources) > 1 or isinstance(models, Mapping)
        self._opened = functools.lru_cache(maxsize=1)(self._open)
        self._last_scorer: tuple[Any, Scorer | EnsembleScorer] | None = None
        first = next(iter(self._sources), None)
        # The first model's own settings fill in the plan and the scoring, for all models.
        self.plan = make_config(given) if first is None else configured(self._opened(first), given)
        self._samplers, self._runs = planned_samplers(self.plan), planned_runs(self.plan)
        if not (self._sources or self._runs):
            raise UserError("A sweep needs a model, or training settings to vary, such as sweep.runs or sweep.seed.")
        self._points_a_model = len(self._samplers) * self.plan.sweep.repeats
        check_size(max(1, len(self._sources)) * max(1, len(self._runs)) * self._points_a_model)
        checked_seeds([seeds_from(self.plan, self.plan.sweep.repeats - 1)[-1]])
        for run, sampler in itertools.product(self._runs, self._samplers):
            make_config(self.plan, run.settings, {"sampler": sampler.settings})
        usage = SweepUsage(self.plan)
        inspect = self._inspect_runs if self._runs else self._inspect_model
        candidates = [candidate for name in self._sources or [""] for candidate in inspect(name, usage)]
        usage.report(overrides, candidates[0].config if self._sources and not self._runs else None)
        self._share_a_reference(candidates)

    def _open(self, name: str) -> Model:
        return first_then_all(lambda: load_with(self._sources[name], self._given))

    def _config(self, model_config: ConfigDict, *layers: Settings) -> ConfigDict:
        config = override_model_config(model_config, self._given, *layers, section(self.plan, "evaluate."))
        # Whether an extractor was asked for decides how arrays are scored.
        unstated = {key: self.plan[key] for key in section(self.plan, "evaluate.").keys() - stated(self.plan).keys()}
        return filled_in(config, unstated)

    def _inspect_model(self, name: str, usage: SweepUsage) -> Iterator[_Candidate]:
        """Validates each sampler for a stored model, and records which settings take effect."""
        model, run = self._opened(name), Combination({}, {})
        check_size(len(planned_snapshots(model, self.plan.sweep.snapshots)) * self._points_a_model)
        for sampler in self._samplers:
            config = self._config(model.config, {"sampler": sampler.settings})
            sampling_from(model, config)
            usage.add_point(get_scoring_usage(config, model.space, self._data is not None), run, sampler)
        yield _Candidate(name, model.config, run, model.space)

    def _inspect_runs(self, name: str, usage: SweepUsage) -> Iterator[_Candidate]:
        """Reads the data of each run that starts from the model `name`, if any, and records which settings take effect."""
        start, has_validation = self._opened(name) if self._sources else None, self._validation is not None
        if start:
            check_same_structure(start, self._overrides)
        exclusions = (
            Exclusion(True, "evaluate.every evaluate.after_training", "a sweep scores each run when it ends"),
            Exclusion(self._data is not None, "data.source", "`data=` replaces it"),
            Exclusion(has_validation, "data.validation", "`validation=` replaces it"),
        )
        configs = [
            prepare_training_config(self._get_run_settings(start, run), start, self._data, self._validation)
            for run in self._runs
        ]
        # Grouped by their data, so that each data set is read once and only one is in memory.
        groups = collections.defaultdict(list)
        for run, config in zip(self._runs, configs, strict=True):
            groups[_get_data_key(config)].append((run, config))
        for group in groups.values():
            dataset = training_data(group[0][1], self._data, None, start.space if start else None)
            space = with_codec(group[0][1], dataset.space, start)
            for run, config in group:
                for sampler in self._samplers:
                    point = make_config(
                        config, section(self._given | run.settings, "sampler."), {"sampler": sampler.settings}
                    )
                    run_usage = get_training_usage(point, dataset, space, start, has_validation)
                    usage.add_point(apply_exclusions(run_usage, *exclusions), run, sampler)
                yield _Candidate(label_of(({"model": name} if name else {}) | run.axes), config, run, space)

    def _share_a_reference(self, candidates: list[_Candidate]) -> None:
        """Chooses one reference for all candidates, or raises `UserError`: scores against different data cannot be ranked."""
        is_ensemble = scores_ensembles(self.plan, candidates[0].space)
        configs = [self._config(candidate.config, candidate.run.settings) for candidate in candidates]
        sources = [(is_ensemble and named_validation(config.data)) or config.data.source for config in configs]
        if len(set(map(absolute_source, sources))) > 1 and self._data is None and not self.plan.evaluate.reference:
            self.plan.evaluate.reference = next(filter(None, sources))
            say(f"The models name different data. All are compared with {self.plan.evaluate.reference}.")
        first_scorer = None
        for candidate in candidates:
            scorer = self._scorer(self._config(candidate.config, candidate.run.settings), candidate.space)
            first_scorer = first_scorer or scorer
            if scorer is not first_scorer and not has_same_reference(first_scorer, scorer):
                raise UserError(
                    f"`{candidates[0].name}` and `{candidate.name}` would be scored against different references, because "
                    "their data.* settings differ, so they cannot be ranked. Score them in separate sweeps."
                )
        by_source = {candidate.config.data.source: candidate for candidate in candidates}
        if isinstance(first_scorer, EnsembleScorer) and len(by_source) > 1:
            require_held_out(first_scorer, {candidate.name: candidate.config for candidate in by_source.values()})

    def _scorer(self, config: ConfigDict, space: DataSpace) -> Scorer | EnsembleScorer:
        """Models of the same data share one."""
        kind = _get_data_key(config), space.shape, space.is_pixels, space.condition and space.class_names
        if self._last_scorer is None or self._last_scorer[0] != kind:
            # Runs train on the data, which is then not held out.
            held_out = self._validation if self._runs or self._data is None else self._data
            self._last_scorer = kind, scorer_from(config, space, self._data, held_out=held_out, source=self._data)
        return self._last_scorer[1]

    def _of_model(self, last: Model, run: Combination, is_mine: Iterator[bool]) -> Iterator[Trial]:
        base = self._config(last.config, run.settings)
        scorer = self._scorer(base, last.space)

        def score(model: Model, config: ConfigDict, seeds: range) -> Score:
            return scorer.score_model(sampling_from(model, config), seeds)

        for snapshot in planned_snapshots(last, self.plan.sweep.snapshots):
            model = load_like(snapshot, last) if snapshot else last
            axes, logged_loss = run.axes | ({"images": model.images_seen} if snapshot else {}), _validation_loss(model)
            for sampler, repeat in itertools.product(self._samplers, range(self.plan.sweep.repeats)):
                config, seeds = make_config(base, {"sampler": sampler.settings}), seeds_from(base, repeat)
                key, loss = score_key(model, config, scorer, seeds), None if config.sampler.ema else logged_loss
                work = functools.partial(score, model, config, seeds) if next(is_mine) else None
                yield Trial(Point(axes | sampler.axes, key, loss), model.images_seen, work)

    def _get_run_settings(self, start: Model | None, run: Combination) -> ConfigDict:
        settings = self._given | run.settings
        settings = (inherited_settings(start, settings) if start else {}) | settings
        unswept = {key: value for key, value in settings.items() if not key.startswith("sweep.")}
        return make_config(unswept, _WHILE_TRAINING)

    def _trained(self, start: Model | None, run: Combination, is_mine: bool) -> Model | None:
        """None while another job has yet to finish it."""
        config = self._get_run_settings(start, run)
        workdir = get_workdir(self._folder, config, run.axes, start)
        if is_mine:
            # JAX keeps every run's compiled step for ever, and some seventy of them crash the process.
            jax.clear_caches()
            # The settings of all runs have been reported together.
            return run_training(config, {}, workdir, self._data, self._validation, start)
        if on_first_process(lambda: images_seen_by(workdir / "model")) < config.train.images:
            return None
        return load_like(workdir, start) if start else load_with(workdir, config)

    def _of_run(self, start: Model | None, run: Combination, is_mine: bool) -> Iterable[Trial]:
        """One job trains and scores it."""
        if model := self._trained(start, run, is_mine):
            return self._of_model(model, run, itertools.repeat(is_mine))
        return [Trial(Point(run.axes, key=""))] * self._points_a_model

    def __iter__(self) -> Iterator[Trial]:
        is_mine = (index % self.plan.sweep.jobs == self.plan.sweep.job for index in itertools.count())
        for name in self._sources or [""]:
            model, axes = self._opened(name) if self._sources else None, {"model": name} if self._shows_models else {}
            for run in self._runs:
                yield from self._of_run(model, run._replace(axes=axes | run.axes), next(is_mine))
            if model and not self._runs:
                yield from self._of_model(model, Combination(axes, {}), is_mine)


def sweep(
    models: Models,
    settings: Settings,
    folder: PathLike,
    *,
    data: Data | None = None,
    validation: Data | None = None,
    samplers: Mapping[str, Any] | None = None,
    extractor: Callable[[Array], Array] | None = None,
    metrics: Sequence[type[Metric]] = (),
) -> SweepResult:
    """Scores the points that `sweep.*` lists, except those already in `folder`, and reports on all of them.

    Args:
        models: one, a list, or a dict by name. Each is a model, or anything that `load` takes. A sweep over training
            settings fine-tunes each, or with None trains anew, in `folder`/runs.
        settings: over each model's own. All are scored with the first one's `evaluate.*` settings.
        data, extractor, metrics: as for `evaluate`. Runs train on that data, with `validation`.
        samplers: by name, each as `generate`'s `sampler`, or a dict of sampler settings. They join `sweep.variants`.

    Example:
        sweep(["runs/a", "runs/b"], {"sweep": {"solver": ["heun", "ipndm"], "steps": [8, 16], "repeats": 3}}, "out")
    """
    given = stated(settings or {})
    arguments = drop_none({"evaluate.extractor": extractor}) | added_to(given, "evaluate.metrics", metrics)
    variants = [
        {"name": name} | (dict(sampler) if isinstance(sampler, Mapping) else {"solver": sampler})
        for name, sampler in (samplers or {}).items()
    ]
    arguments |= added_to(given, "sweep.variants", variants)
    trials = _Trials(models, merge_overrides(settings, as_arguments(arguments)), as_path(folder), data, validation)
    return run_sweep(trials, as_path(folder), trials.plan.sweep.job)
