"""edm_jax's networks in plain PyTorch, with the same layers. Each is called as `network(x, c_noise)`, channels first."""

from benchmarks.twins.ddpmpp import DDPMppTwin
from benchmarks.twins.dit import DiTTwin
from benchmarks.twins.edm2 import EDM2Twin

_TWINS_BY_BACKBONE = {"UNet": DDPMppTwin, "DiT": DiTTwin, "EDM2UNet": EDM2Twin}


def build_twin(description):
    """`description` is the result of `jax_workloads.describe_network`."""
    return _TWINS_BY_BACKBONE[description["backbone"]](description["shape"], **description["fields"])
