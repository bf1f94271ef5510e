"""The training data of a run, which when it resumes is read as it was before."""

import contextlib
import functools

from ml_collections import ConfigDict

from edm_jax.data.axes import NOT_PERIODIC
from edm_jax.data.dataset import Dataset
from edm_jax.data.opening import Data
from edm_jax.data.space import DataSpace
from edm_jax.errors import UserError
from edm_jax.runtime.progress import say
from edm_jax.settings.config import filled_in
from edm_jax.settings.data import keeps_teacher_space, training_data
from edm_jax.training.records import MODEL_STILL_OPENS, RunRecord


def restore_resize_method(config: ConfigDict, previous_run: RunRecord | None) -> ConfigDict:
    """Returns `config` with Lanczos's filter if the run began before `data.resize` existed."""
    if not (previous_run and previous_run.predates_alignment) or config.data.resize == "lanczos":
        return config
    say(f"Warning: data.resize={config.data.resize} has no effect: this run began with lanczos.")
    return filled_in(config, {"data.resize": "lanczos"})


def read_run_data(
    config: ConfigDict, data: Data | None, pretrained: DataSpace | None, previous_run: RunRecord | None
) -> Dataset:
    """Returns the training data, with the classes, the layout and the periodic axes that `previous_run` recorded."""
    classes = None
    if previous_run and previous_run.classes is not None and previous_run.config["data.labels"] == config.data.labels:
        classes = tuple(previous_run.classes)
    if not (previous_run and previous_run.predates_alignment):
        return training_data(config, data, classes, pretrained)
    if not (config.data.periodic or previous_run.identity["periodic axes (data.periodic)"]):
        config = filled_in(config, {"data.periodic": (NOT_PERIODIC,)})
    if pretrained and not keeps_teacher_space(config, pretrained):
        # Fine-tuning kept the stored channel order when this run began.
        pretrained = None
    read = functools.partial(training_data, config, data, classes, pretrained)
    recorded_shape = tuple(previous_run.identity["image shape"])
    try:
        dataset = read()
    except UserError as error:
        with contextlib.suppress(UserError):
            return read(recorded_shape)
        raise UserError(f"{error} Nothing was changed. {MODEL_STILL_OPENS}") from error
    if len(dataset.shape) != len(recorded_shape):
        with contextlib.suppress(UserError):
            return read(recorded_shape)
    return dataset
