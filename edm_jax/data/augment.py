"""Non-leaking augmentation (EDM, Appendix F.2).

The network is told how each image was transformed, and is told "not at all" when sampling, so
the transformations regularise training without appearing in the samples.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

LABELS = 9

# The low-pass filter of the sym6 wavelet (Daubechies 1992).
_SYM6 = np.array([
    0.015404109327027373, 0.0034907120842174702, -0.11799011114819057, -0.048311742585633,
    0.4910559419267466, 0.787641141030194, 0.3379294217276218, -0.07263752278646252,
    -0.021060292512300564, 0.04472490177066578, 0.0017677118642428036, -0.007800708325034148,
])  # fmt: skip
# The filter's reach before its centre, in samples at twice the resolution.
_LEAD = 5

_einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)


class Transform(NamedTuple):
    """The values drawn for one image. All zeros leave it as it is."""

    xflip: Array
    yflip: Array
    scale: Array
    angle: Array
    stretch: Array
    stretch_angle: Array
    shift: Array

    def labels(self) -> Float[Array, " 9"]:
        rotation = [jnp.cos(self.angle) - 1, jnp.sin(self.angle)]
        stretch = [self.stretch * jnp.cos(self.stretch_angle), self.stretch * jnp.sin(self.stretch_angle)]
        return jnp.array([self.xflip, self.yflip, self.scale, *rotation, *stretch, *self.shift], jnp.float32)


def draw_transform(key: Array, probability: float) -> Transform:
    """Each kind of transformation applies with `probability`, except the x-flip, which always does."""
    uniform_key, normal_key = jax.random.split(key)
    uniform, normal = (
        jax.random.uniform(uniform_key, (10,), jnp.float32),
        jax.random.normal(normal_key, (4,), jnp.float32),
    )
    flips, scales, rotates, stretches, shifts = uniform[:5] < probability
    x_bit, y_bit, oblique = uniform[5:8] < 0.5
    angle, stretch_angle = (2 * uniform[8:] - 1) * jnp.pi
    return Transform(
        xflip=x_bit,
        yflip=flips & y_bit,
        scale=scales * normal[0],
        angle=rotates * angle,
        stretch=stretches * normal[1],
        stretch_angle=(stretches & oblique) * stretch_angle,
        shift=shifts * normal[2:],
    )


def _filter_matrix(size: int) -> np.ndarray:
    """M[k, n] = h[k − 2n]: doubles the resolution of `size` pixels. Its transpose halves it again."""
    offsets = np.arange(2 * size + len(_SYM6) - 2)[:, None] - 2 * np.arange(size)
    return np.where((offsets >= 0) & (offsets < len(_SYM6)), _SYM6[offsets % len(_SYM6)], 0).astype(np.float32)


def _reflect_and_double(size: int) -> np.ndarray:
    reflection = np.pad(np.eye(size, dtype=np.float32), [(size - 1, size - 1), (0, 0)], mode="reflect")
    return _filter_matrix(len(reflection)) @ reflection


def _rotate(x: Array, y: Array, angle: Array) -> tuple[Array, Array]:
    return jnp.cos(angle) * x - jnp.sin(angle) * y, jnp.sin(angle) * x + jnp.cos(angle) * y


def _source_of(x: Array, y: Array, transform: Transform, width: int, height: int) -> tuple[Array, Array]:
    """Where the output point (x, y) reads the source, both in pixels from the centre."""
    x, y = x - 0.125 * width * transform.shift[0], y - 0.125 * height * transform.shift[1]
    x, y = _rotate(x, y, transform.stretch_angle)
    stretch, zoom = 2 ** (0.2 * transform.stretch), 2 ** (-0.2 * transform.scale)
    x, y = _rotate(x / stretch, y * stretch, transform.angle - transform.stretch_angle)
    return zoom * x, zoom * y


def apply_transform(image: Float[Array, "height width channels"], transform: Transform) -> Array:
    """Flips, then warps bilinearly at twice the resolution, which keeps the image sharp."""
    height, width, _ = image.shape
    image = jnp.where(transform.xflip, image[:, ::-1], image)
    image = jnp.where(transform.yflip, image[::-1], image)
    doubled = _einsum("kh,lw,hwc->ckl", _reflect_and_double(height), _reflect_and_double(width), image)

    down_rows, down_columns = _filter_matrix(height), _filter_matrix(width)
    y = (jnp.arange(len(down_rows), dtype=jnp.float32)[:, None] - _LEAD - (height - 1)) / 2
    x = (jnp.arange(len(down_columns), dtype=jnp.float32)[None] - _LEAD - (width - 1)) / 2
    x, y = _source_of(x, y, transform, width, height)
    at = [2 * y + _LEAD + 3 * (height - 1), 2 * x + _LEAD + 3 * (width - 1)]
    warped = jax.vmap(lambda plane: jax.scipy.ndimage.map_coordinates(plane, at, order=1))(doubled)
    return _einsum("kh,lw,ckl->hwc", down_rows, down_columns, warped)
