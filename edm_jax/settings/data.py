"""From `data.*` settings to data sets."""

from ml_collections import ConfigDict

from edm_jax.data.codecs import Standardised
from edm_jax.data.dataset import Dataset
from edm_jax.data.opening import Data, title_of
from edm_jax.data.reading import Reader
from edm_jax.data.source import Options
from edm_jax.data.space import DataSpace
from edm_jax.data.validation import adopt_normalization, read_validation, require_disjoint
from edm_jax.errors import UserError
from edm_jax.runtime.progress import say
from edm_jax.settings.usage import Exclusion

NO_VALIDATION = "none"


def _reader(settings: ConfigDict) -> Reader:
    options = Options(
        settings.labels,
        settings.axes,
        variables=settings.variables,
        given=settings.given,
        resize_method=settings.resize,
    )
    anomalies = {"auto": None, "true": True, "false": False}[settings.anomalies]
    shaping = settings.upscale, settings.crop, settings.periodic, anomalies
    return Reader(settings.resolution, options, settings.condition or None, *shaping)


def exclude_unused_resize(config: ConfigDict) -> Exclusion:
    return Exclusion(not config.data.resolution, "data.resize", "data.resolution is 0")


def keeps_teacher_space(config: ConfigDict, pretrained: DataSpace) -> bool:
    """Returns whether the run distills a model of arrays, whose normalization and periodic axes it must keep."""
    has_normalization = any(
        form and isinstance(form.codec, Standardised) for form in (pretrained, pretrained.condition)
    )
    return has_normalization and config.diffusion.objective == "consistency"


def training_data(
    config: ConfigDict,
    given: Data | None = None,
    classes: tuple[str, ...] | None = None,
    pretrained: DataSpace | None = None,
    recorded_shape: tuple[int, ...] = (),
) -> Dataset:
    """Reads the training data, and logs one line about it.

    Args:
        given: stands in for `data.source`.
        classes: those of a model or of a resumed run.
        pretrained: the space of the model that is fine-tuned or distilled.
        recorded_shape: that of a resumed run's examples, which settles an uncertain layout.
    """
    data = config.data.source if given is None else given
    reader = _reader(config.data)
    reader = reader._replace(options=reader.options._replace(like=recorded_shape), pretrained=pretrained)
    if pretrained and keeps_teacher_space(config, pretrained):
        dataset = reader.with_expected(pretrained.of_pictures).read(data, classes or pretrained.class_names or None)
        dataset = adopt_normalization(dataset, pretrained, title_of(data))
    else:
        dataset = reader.read(data, classes)
    say(f"Read {title_of(data)}: {dataset}")
    return dataset


def read_model_data(config: ConfigDict, space: DataSpace, data: Data) -> Dataset:
    """Reads examples, with their classes and conditions, in the layout of a model's `space`."""
    dataset = _reader(config.data).with_expected(space.of_pictures).read(data, space.class_names or None)
    say(f"Read {title_of(data)}: {dataset}")
    return dataset


def paired_data(config: ConfigDict, space: DataSpace) -> Dataset | None:
    """Where a model of pairs gets typical conditions."""
    return read_model_data(config, space, config.data.source) if space.condition else None


def plain_data(config: ConfigDict, source: str, space: DataSpace) -> Dataset:
    """Examples like those of `space`, without their classes and conditions."""
    options = Options(axes=config.data.axes, like=space.shape, expected=space, resize_method=config.data.resize)
    reader = Reader(config.data.resolution, options, crop=config.data.crop, anomalies=False)
    return reader.read_and_log_remarks(source)


def read_scored_images(config: ConfigDict, images: Data) -> Dataset:
    """Reads images that are scored in place of a model's samples, resized as their reference is."""
    settings = config.data
    options = Options(axes=settings.axes, variables=settings.variables, resize_method=settings.resize)
    return Reader(settings.resolution, options).read_and_log_remarks(images)


def named_validation(settings: ConfigDict) -> str | None:
    return None if settings.validation.lower() in ("", NO_VALIDATION) else settings.validation


def _held_out(reader: Reader, data: Data, training: Dataset, most: int) -> Dataset:
    held_out = read_validation(reader, data, training.space, most)
    require_disjoint(held_out, training, title_of(data))
    say(f"Held out for validation: {len(held_out):,} examples of {title_of(data)}.")
    return held_out


def validation_data(config: ConfigDict, given: Data | None, source: Data | None, training: Dataset) -> Dataset | None:
    """`given` stands in for `data.validation`, and `source` for `data.source`."""
    reader, most = _reader(config.data), config.train.validation_images
    if (data := named_validation(config.data) if given is None else given) is not None:
        # data.condition belongs to data.source. Held-out pairs bring their own.
        return _held_out(reader._replace(condition=None), data, training, most)
    if config.data.validation or not training.source.account.has_splits:
        return None
    try:
        return _held_out(reader, config.data.source if source is None else source, training, most)
    # A test split often has no classes. Nobody asked for it, so that does not stop the run.
    except UserError as error:
        say(f"No validation loss, as the held-out split cannot be used: {error}")
        return None


def truth_data(
    config: ConfigDict, space: DataSpace, most: int, given: Data | None, source: Data | None
) -> tuple[Dataset, str]:
    """What ensembles are scored against, and its name. `source` stands in for `data.source`."""
    reader = _reader(config.data)
    held_out = config.evaluate.reference or (named_validation(config.data) if given is None else given)
    if held_out is not None:
        truth = read_validation(reader._replace(condition=None), held_out, space, most, has_any_gaps=True)
        return truth, title_of(held_out)
    if source is not None or config.data.source:
        data = config.data.source if source is None else source
        truth = read_validation(reader, data, space, most, has_any_gaps=True)
        if truth.source.account.has_splits:
            return truth, title_of(data)
        # Given the same conditions, samples are meant to be near the training examples.
        if not space.condition:
            say("No examples are held out, so ensembles are scored against the training data.")
            return truth, title_of(data)
    raise UserError("Ensembles are scored against held-out examples. Set data.validation, or in Python give them.")
