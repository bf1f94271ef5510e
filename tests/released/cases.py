"""The runs in files.zip, as their owner would start them. Paths are relative to the unpacked archive."""

import flax.linen as nn
import numpy as np

import edm_jax as edm

SETTINGS = {
    "network": {"channels": 4, "multipliers": (1,), "blocks": 1, "attention": ()},
    "train": {"images": 48, "batch": 8, "rampup": 8, "ema_halflife": 16, "ema_rampup": 0, "dropout": 0.1},
    "train.log_every": 8,
    "train.snapshot_every": 0,
    "train.preview_images": 0,
    "sampler.steps": 3,
    "evaluate": {"extractor": "pixels", "samples": 8},
}
MUON = {
    "network": {"architecture": "edm2", "channels": 16},
    "diffusion": {"loss_weight": "learned", "stratified": True},
    "train": {"optimiser": "muon", "learning_rate": 0, "cooldown": 0.7, "posthoc_ema": True, "snapshot_every": 16},
}


class Pointwise(nn.Module):
    width: int = 4

    @nn.compact
    def __call__(self, x, c_noise, **conditions):
        return nn.Dense(x.shape[-1])(nn.silu(nn.Dense(self.width)(x) + c_noise[:, None, None, None]))


# By name: the source, further settings and the backbone.
RUNS = {
    "adam": ("photos", {}, None),
    "muon": ("fields.npy", MUON, None),
    "ddpm": ("photos", {"network.architecture": "ddpm"}, None),
    "unet": ("photos", {}, edm.UNet(channels=4, multipliers=(1,), blocks=1, attention_levels=())),
    "own": ("photos", {}, Pointwise()),
    "pairs": ("photos", {"data.condition": "data/sketches"}, Pointwise()),
    **{name: (name, {}, Pointwise()) for name in ("prepared", "spellings", "listed", "splits", "profiled", "counts")},
}
MISREAD = ("splits", "profiled", "counts")


def train(name, workdir):
    source, settings, backbone = RUNS[name]
    return edm.train(edm.make_config(SETTINGS, settings, {"data.source": f"data/{source}"}), workdir, backbone=backbone)


def load(name):
    return edm.load(f"runs/{name}", backbone=RUNS[name][2])


def draw(model):
    return edm.generate(model, range(4), condition=np.full((4, 4, 3), 99, np.uint8) if model.space.condition else None)


def swapped_profile(image_cms):
    """An ICC profile in which the first channel is blue and the third red."""
    content = image_cms.ImageCmsProfile(image_cms.createProfile("sRGB")).tobytes()
    swapped = content.replace(b"rXYZ", b"temp").replace(b"bXYZ", b"rXYZ").replace(b"temp", b"bXYZ")
    return swapped.replace("sRGB".encode("utf-16-be"), "BGR ".encode("utf-16-be"))
