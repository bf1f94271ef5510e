"""A researcher's ideas, written with public names alone."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import edm_jax as edm


class Huber(edm.Objective):
    """A robust loss with a learned offset, whose corner narrows over the run."""

    corner: float = 0.5

    def init(self):
        return {"offset": jnp.zeros(())}

    def __call__(self, denoise, batch, params):
        sigma = edm.LogNormal().quantile(batch.share)
        error = denoise(batch.clean + sigma[:, None, None, None] * batch.noise, sigma) + params["offset"] - batch.clean
        corner = self.corner * (1 - batch.progress / 2)
        return edm.Losses(jnp.mean(jnp.sqrt(error**2 + corner**2) - corner, axis=(1, 2, 3)), sigma)


class Trigonometric(edm.Parameterisation):
    """TrigFlow's coefficients."""

    scale: float = 0.5

    def coefficients(self, sigma):
        angle = jnp.arctan(sigma / self.scale)
        return edm.Coefficients(jnp.cos(angle) ** 2, -self.scale * jnp.sin(angle), jnp.cos(angle) / self.scale, angle)


class Bounded(nn.Module):
    """A network of dense layers that takes the data's classes, and keeps its weights within a limit."""

    limit: float = 0.25
    classes: int = 0

    def fit(self, classes, augment_labels, dropout):
        return self.clone(classes=classes)

    def project(self, params):
        return jax.tree.map(lambda p: jnp.clip(p, -self.limit, self.limit), params)

    def describe(self):
        return {"limit": self.limit}

    @nn.compact
    def __call__(self, x, c_noise, labels=None):
        h = nn.Dense(4)(x) + c_noise[:, None, None, None]
        if self.classes:
            h += nn.Dense(4)(nn.one_hot(labels, self.classes))[:, None, None]
        return nn.Dense(x.shape[-1])(nn.silu(h))


class Brightness(edm.Metric):
    """The mean pixel, and how far the mean feature is from the reference's."""

    count, pixels, features = 0, 0.0, 0.0

    def update(self, samples, features):
        self.count += len(samples)
        self.pixels += samples.mean(axis=(1, 2, 3)).sum()
        self.features += features.sum(axis=0)

    def result(self):
        gap = self.features / self.count - self.reference.features.mean(axis=0)
        return {"brightness": self.pixels / self.count, "gap": np.linalg.norm(gap)}


class Damped(edm.Solver):
    """Euler's method with shorter steps."""

    share: float = 1.0

    def step(self, step, x, state):
        return x + self.share * (step.t_next - step.t) * step.slope(x, step.t), state


def colours(samples):
    return samples.mean(axis=(1, 2))
