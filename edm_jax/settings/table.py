"""Every setting once: its default, its meaning and its valid range.

Durations and intervals are counted in images. Nothing heavy is imported here, so that a bad
setting is reported at once.
"""

from collections.abc import Callable, Mapping
from typing import Any

from ml_collections import ConfigDict

from edm_jax.errors import UserError, suggestion
from edm_jax.limits import MAX_BLOCKS, MAX_SEED, MAX_SEEDS
from edm_jax.registry import names
from edm_jax.settings.kinds import Choice, Names, Setting, Several, Variants


def _has(*methods: str) -> Callable[[Any], bool]:
    """The test for an object, and not its class, that has one of these."""
    return lambda value: not isinstance(value, type) and any(hasattr(value, method) for method in methods)


# The styles of one U-Net, and the other backbones.
_ARCHITECTURES = (*names("style"), *(name for name in names("backbone") if name != "unet"))

SETTINGS: dict[str, Setting] = {
    "seed": Setting(0, "Decides the initial weights, the order of the data and all training noise.", high=MAX_SEED),
    "precision": Setting("auto", "What the network's inner layers compute in; weights stay float32. On a GPU, `auto` trains in bfloat16 where the card has it, and samples in float16, recomputing in a wider type any example that overflows.", ("auto", "float32", "tensorfloat32", "float16", "bfloat16")),
    "data.source": Setting("", "A folder or ZIP file of images, NumPy, NetCDF, CSV or Parquet files, a Zarr store, CIFAR's or MNIST's own files, a prepared folder, `tfds:NAME[:SPLIT]` or `builtin:fashion-mnist`."),
    "data.validation": Setting("", "A source of held-out data, or `none`. By default the source's own validation or test split."),
    "data.resolution": Setting(0, "Centre-crop and resize to this square. 0 keeps the size.", high=4096),
    "data.resize": Setting("lanczos", "How `data.resolution` resizes images. `adm` halves with a box filter and then resizes bicubically, as for ImageNet's FID references.", ("lanczos", "adm")),
    "data.labels": Setting(True, "Condition on the classes, if the source has any."),
    "data.axes": Setting("", "The order of an array's axes, such as `nchw`, `nc` (a table), `nwc` (series) or `ndhwc` (volumes), where its shape leaves that open."),
    "data.variables": Names((), "The variables of NetCDF or Zarr data, by default its only one, or the columns of a CSV file, by default all."),
    "data.given": Names((), "Variables or columns that condition those, such as `time.month`. With `data.condition`, they are in that source."),
    "data.periodic": Names((), "The axes that wrap around, by name or letter, or `none`. By default, longitudes that circle the globe."),
    "data.anomalies": Setting("auto", "Whether the network sees each cell less its own mean, which ties a model to its domain. `auto` does so for NetCDF and Zarr variables with a strong fixed pattern.", ("auto", "true", "false")),
    "data.crop": Setting(0, "Train on random crops of this side, and sample in tiles of it. 0 takes whole examples.", high=2**20),
    "data.condition": Setting("", "A second source, whose examples condition those of the same name or number."),
    "data.codec": Setting("", "A VAE in whose latents the network works, such as `hf:stabilityai/sd-vae-ft-mse`, or its folder. For a latent model, where its VAE is."),
    "data.latent_scaling": Setting("measured", "How latents become the signal: each channel `measured` on the data, or with `edm2`'s constants for ImageNet.", ("measured", "edm2")),
    "data.upscale": Setting(1, "Above 1, learn super-resolution by this factor.", low=1, high=64),
    "network.architecture": Choice("ddpmpp", "The backbone.", _ARCHITECTURES, own="a Linen module", accepts=_has("apply")),
    "network.channels": Setting(128, "The base width: even, and at least 4. 0 picks one for the data.", high=4096),
    "network.multipliers": Setting((2, 2, 2), "Each level's width, in base widths. Empty picks levels and attention for the resolution.", low=1, high=64),
    "network.blocks": Setting(4, "Residual blocks in each level.", low=1, high=MAX_BLOCKS),
    "network.attention": Setting((16,), "The image heights at which blocks have self-attention.", low=1, high=4096),
    "network.width": Setting(0, "The width of `dit`. 0 is 4 × `channels`, which with `depth` 0 gives about the U-Net's size.", high=8192),
    "network.depth": Setting(0, "Its blocks. 0 is 4 × `blocks`.", high=MAX_BLOCKS),
    "network.heads": Setting(0, "Its attention heads. 0 gives each about 64 channels, and has at least 4.", high=256),
    "network.patch": Setting(0, "The side of its patches. 0 picks one for the data.", high=256),
    "diffusion.parameterisation": Choice("edm", "The coefficients around the network.", names("parameterisation"), own="a `Parameterisation`", accepts=_has("sigma_range")),
    "diffusion.sigma_data": Setting(0.5, "The deviation of the data, for `edm`.", positive=True),
    "diffusion.objective": Choice("denoising", "What training minimises. `denoising` takes the next five settings, and `consistency`, which distilling sets, the six after those too.", names("objective"), own="an `Objective`", accepts=_has("init")),
    "diffusion.noise": Choice("auto", "The distribution of σ in training. `auto` is the parameterisation's own, or else `lognormal`.", ("auto", *names("noise")), own="an object with `quantile(share)`", accepts=_has("quantile")),
    "diffusion.p_mean": Setting(-1.2, "The mean of ln σ, for `lognormal`.", low=-10, high=10),
    "diffusion.p_std": Setting(1.2, "The deviation of ln σ, for `lognormal`.", high=10),
    "diffusion.loss_weight": Choice("c_out", "λ is 1 / c_out², or 1 / σ². `learned` is EDM2's: the first, divided by the loss at each σ. `min_snr` is min(1 / σ², γ).", names("weight"), own="a function of (parameterisation, sigma)", accepts=_has("__call__")),
    "diffusion.gamma": Setting(5.0, "γ, for `min_snr`.", positive=True),
    "diffusion.first_divisor": Setting(2.0, "At the start, the gap between `consistency`'s two levels is 1 to 5 times σ over this.", low=1, high=10**5),
    "diffusion.last_divisor": Setting(64.0, "The same at the end.", low=1, high=10**5),
    "diffusion.stages": Setting(0, "In how many stages the divisor rises. 0 raises it at every step.", high=1000),
    "diffusion.huber": Setting(0.00054, "The RMS difference below which `consistency`'s distance is squared.", high=1000),
    "diffusion.per_gap": Setting(False, "Divide that distance by the gap, in place of the loss weight."),
    "diffusion.follow_teacher": Setting(False, "Step between the two levels along the starting model's ODE, and not towards the example."),
    "diffusion.stratified": Setting(False, "Spread each batch's σ evenly over their distribution."),
    "train.images": Setting(200_000_000, "How long to train, rounded up to whole batches.", low=1),
    "train.batch": Setting(512, "Images in one update, over all devices. 0 picks a number for the data.", high=2**20),
    "train.micro_batch": Setting(0, "The most images a device takes at once. It changes speed and memory, not the update. 0 picks a size that fits."),
    "train.optimiser": Choice("adam", "`muon` orthogonalises the updates of kernels, and leaves the rest to Adam.", names("optimiser"), own="an optax transformation, with its own rate", accepts=_has("update")),
    "train.beta2": Setting(0.999, "Adam's β₂.", high=0.99999),
    "train.learning_rate": Setting(1e-3, "The rate after the ramp-up. 0 picks one that suits the optimiser and the network, and less for fine-tuning and distilling."),
    "train.weight_decay": Setting(0.0, "Each step shrinks the kernels by this times the rate, as in AdamW.", high=1000),
    "train.rampup": Setting(10_000_000, "The warmup: images over which the rate rises from 0. Unless it is set, at most 5% of `train.images`."),
    "train.decay_after": Setting(0, "Images after which the rate falls as 1 / √images. 0 keeps it."),
    "train.cooldown": Setting(0.0, "The last share of the run, over which the rate falls linearly to 0.", high=1),
    "train.ema_halflife": Setting(500_000, "The half-life of the weight average that is sampled from."),
    "train.ema_rampup": Setting(0.05, "Caps that half-life at this share of the images seen. 0 lifts the cap.", high=1),
    "train.ema_length": Setting(0.0, "Above 0, the average is a power function of this σ_rel, and has no half-life.", high=0.28),
    "train.posthoc_ema": Setting(False, "Keep two more averages in each snapshot, for `sampler.ema`."),
    "train.label_dropout": Setting(0.0, "The share of examples that lose their class and their vector, which guidance needs.", high=1),
    "train.dropout": Setting(0.13, "The dropout rate.", high=0.99),
    "train.augment": Setting(0.0, "The probability of each non-leaking augmentation. 0 turns them off.", high=1),
    "train.flip": Setting(False, "Mirror half the images without telling the network."),
    "train.clip_norm": Setting(0.0, "Clip the gradient to this norm. 0 does not clip."),
    "train.deterministic": Setting(False, "Use only deterministic GPU kernels in the train step, so that a run repeats bit for bit. It may be slower. A CPU always repeats."),
    "train.max_skipped": Setting(10, "Stop after this many non-finite steps in a row.", low=1),
    "train.log_every": Setting(50_000, "Images between lines of metrics.", low=1),
    "train.validation_images": Setting(1024, "Held-out images in the validation loss of each line.", low=1, high=2**20),
    "train.callbacks": Several((), "Called at each line of metrics.", of=Choice("", "", own="a function of an `Event`")),
    "train.checkpoint_every": Setting(2_500_000, "Images between checkpoints.", low=1),
    "train.checkpoint_minutes": Setting(30.0, "Also save when this long has passed without a checkpoint.", positive=True),
    "train.keep_checkpoints": Setting(3, "How many checkpoints to keep.", low=2),
    "train.snapshot_every": Setting(10_000_000, "Images between model folders kept for good. 0 keeps none."),
    "train.preview_every": Setting(10_000_000, "Images between sample grids. There is always one at the end; 0 draws only that."),
    "train.preview_images": Setting(64, "Images in a sample grid. 0 draws none.", high=1024),
    "sampler.ema": Setting(0.0, "Above 0, sample from the weight average of this σ_rel, rebuilt from the run's snapshots.", high=0.28),
    "sampler.solver": Choice("heun", "The ODE solver.", (*names("solver"), "rk45"), own="a `Solver`, or a whole sampler with its grid", accepts=_has("step", "grid")),
    "sampler.steps": Setting(18, "Noise levels. Heun evaluates the network 2 × steps − 1 times, the others once a step.", low=1, high=10_000),
    "sampler.grid": Setting("karras", "How the levels are spaced. `consistency`, for distilled models, falls to 0 in each step and adds fresh noise for the next.", names("grid")),
    "sampler.rho": Setting(7.0, "How strongly `karras` crowds its levels at low σ.", low=0.1, high=1000),
    "sampler.sigma_min": Setting(0.0, "The lowest level. 0 is the grid's default."),
    "sampler.sigma_mid": Setting(0.8, "The second level of `consistency`. Further ones lie within a factor of 4 of it.", positive=True),
    "sampler.sigma_max": Setting(0.0, "The highest level. 0 is the grid's default; training on arrays measures one."),
    "sampler.start": Setting("auto", "What the first noise is added to. `mean` is the model's estimate of its data's mean, for one more evaluation. `auto` is `mean` for arrays, and the paper's `zero` for pixels.", ("auto", "zero", "mean")),
    "sampler.schedule": Setting("linear", "σ(t).", ("linear", "ve", "vp")),
    "sampler.scaling": Setting("none", "s(t).", ("none", "vp")),
    "sampler.alpha": Setting(1.0, "Where `heun` takes its second slope: 0.5 is the midpoint method.", high=2, positive=True),
    "sampler.churn": Setting(0.0, "S_churn: the noise added back over the whole run."),
    "sampler.churn_min": Setting(0.0, "S_tmin: no churn below this σ."),
    "sampler.churn_max": Setting(0.0, "S_tmax: no churn above this σ. 0 sets no limit."),
    "sampler.churn_noise": Setting(1.0, "S_noise: scales the added noise.", high=2),
    "sampler.restarts": Setting(0, "Restart sampling: how often to jump back and cross a range of σ again.", high=1000),
    "sampler.restart_min": Setting(0.06, "The low end of that range."),
    "sampler.restart_max": Setting(1.0, "The high end of that range."),
    "sampler.tolerance": Setting(1e-3, "The relative and absolute tolerance of `rk45`.", low=1e-6, high=1),
    "sampler.guidance": Setting(1.0, "The guidance weight: 1 is the model alone, and 0 the guide alone.", high=100),
    "sampler.guide": Setting("", "A weaker model to guide with. By default the model itself, without its class."),
    "sampler.guidance_min": Setting(0.0, "No guidance below this σ."),
    "sampler.guidance_max": Setting(0.0, "No guidance above this σ. 0 sets no limit."),
    "sampler.tuned": Setting("", "A file from `--mode=tune`. It replaces the solver and the grid."),
    "sampler.iterations": Setting(0, "Given observations: the most backward passes in one evaluation. 0 picks a number for the data.", high=256),
    "sampler.size": Setting((), "The samples' length along each spatial axis, reached by tiles. By default the data's, or what a condition gives.", low=1, high=2**26),
    "sampler.overlap": Setting(0.25, "The least share of their side that neighbouring tiles have in common.", high=0.75),
    "sampler.batch": Setting(0, "The most images a device samples at once. 0 picks a size that fits."),
    "evaluate.extractor": Choice("inception", "The features that are compared. Unless it is set, a model of arrays gets ensemble scores.", names("extractor"), own="a JAX function from samples to features", accepts=_has("__call__")),
    "evaluate.metrics": Several(names("metric"), "What is measured besides the Fréchet and the kernel distance.", of=Choice("", "", names("metric"), own="a subclass of `Metric`", accepts=lambda value: hasattr(getattr(value, "func", value), "result") and callable(value))),
    "evaluate.weights": Setting("", "Inception's `.pth` file, or DINOv2's folder or `hf:OWNER/NAME`. By default the official ones are downloaded."),
    "evaluate.samples": Setting(50_000, "How many images to generate.", low=2, high=MAX_SEEDS),
    "evaluate.members": Setting(0, "From 2, score ensembles of this size against held-out examples. 0 is 16 wherever that is the default.", high=10_000),
    "evaluate.first_seed": Setting(0, "The seed of the first of them.", high=MAX_SEED),
    "evaluate.reference": Setting("", "A statistics file or URL, or a data source. By default `data.source`."),
    "evaluate.every": Setting(0, "Images between scores during training. 0 scores none."),
    "evaluate.after_training": Setting(False, "Score the model when training ends."),
    "sweep.snapshots": Setting("last", "Which of a run's models a sweep scores: `last`, `all`, or a list of their image counts."),
    "sweep.repeats": Setting(1, "How many ranges of seeds each point is scored on, one after another.", low=1, high=1000),
    "sweep.jobs": Setting(1, "Into how many independent jobs the sweep is split.", low=1, high=100_000),
    "sweep.job": Setting(0, "Which of them this is, from 0.", high=100_000),
}  # fmt: skip

# The settings that a sweep can vary, by the name of their axis.
SAMPLER_AXES = {key.removeprefix("sampler."): key for key in SETTINGS if key.startswith("sampler.")}
del SAMPLER_AXES["batch"], SAMPLER_AXES["iterations"], SAMPLER_AXES["size"]
TRAINING_SECTIONS = ("seed", "data.", "network.", "diffusion.", "train.")
TRAINING_AXES = [k for k in SETTINGS if k.startswith(TRAINING_SECTIONS) and not isinstance(SETTINGS[k].default, tuple)]


def _sampler_variant(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: SETTINGS[SAMPLER_AXES[name]].convert(value) for name, value in given.items()}


def _training_variant(given: Mapping[str, Any]) -> dict[str, Any]:
    settings = {key: checked(key, value) for key, value in flatten(given).items()}
    if others := [key for key in settings if not key.startswith((*TRAINING_SECTIONS, "precision", "sampler."))]:
        raise UserError(f"{others[0]} cannot differ between the runs of one sweep.")
    return settings


SETTINGS["sweep.variants"] = Variants((), "Whole samplers to compare, as one more axis.", example='{"name": "DDIM", "solver": "euler"}', check=_sampler_variant)  # fmt: skip
SETTINGS["sweep.runs"] = Variants((), "Runs to train and compare, as one more axis.", example='{"name": "v", "diffusion.parameterisation": "v"}', check=_training_variant)  # fmt: skip
SETTINGS |= {f"sweep.{name}": Several((), "", of=SETTINGS[key]) for name, key in SAMPLER_AXES.items()}
SETTINGS |= {f"sweep.{key}": Several((), "", of=SETTINGS[key]) for key in TRAINING_AXES}

# A model's weights are only meaningful with these, so it always brings its own.
STRUCTURAL = ("network.", "diffusion.parameterisation", "diffusion.sigma_data")
# These may name a file or a folder.
PATHS = (
    "data.source",
    "data.validation",
    "data.condition",
    "data.codec",
    "sampler.guide",
    "evaluate.reference",
    "evaluate.weights",
)


def flatten(config: ConfigDict | Mapping[str, Any]) -> dict[str, Any]:
    """The settings by their dotted names."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        is_section = isinstance(value, ConfigDict | Mapping)
        flat |= {f"{key}.{name}": inner for name, inner in flatten(value).items()} if is_section else {key: value}
    return flat


def checked(key: str, value: Any) -> Any:
    """`value` as the setting `key` stores it."""
    if key not in SETTINGS:
        raise UserError(f"There is no setting {key}.{suggestion(key, SETTINGS)}")
    try:
        return SETTINGS[key].convert(value)
    except UserError:
        raise
    except (ValueError, TypeError, OverflowError, KeyError, RecursionError):
        hint = f" Did you mean {value.__name__}()?" if isinstance(value, type) else ""
        raise UserError(f"{key} must be {SETTINGS[key].expected}, not {value!r:.200}.{hint}") from None


def describe_settings() -> str:
    """A Markdown table of all settings."""
    rows = ["| setting | default | valid | meaning |", "|---|---|---|---|"]
    for key, setting in SETTINGS.items():
        if not setting.meaning:
            continue
        value = setting.default
        shown = ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
        rows.append(f"| `{key}` | {shown} | {setting.expected} | {setting.meaning} |")
    rows += [
        "| `sweep.NAME` | | a list | Values to try for `sampler.NAME`, for any NAME but `batch`, `iterations` and `size`. |",
        "| `sweep.KEY` | | a list | Values to train with, for `seed` or a `data.`, `network.`, `diffusion.` or `train.` setting that is not a list. |",
    ]
    return "\n".join(rows)
