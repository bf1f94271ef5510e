"""Gaussian fields, for which the denoiser and the posterior are known in closed form."""

import dataclasses

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

import edm_jax as edm
from tests.helpers import tiny_config


class Exact(nn.Module):
    """With EDM's coefficients, the denoiser of a Gaussian whose covariance has these eigenvectors and eigenvalues."""

    def __call__(self, x, c_noise, **conditions):
        mean, vectors, values = (self.get_variable("params", name) for name in ("mean", "vectors", "values"))
        sigma = jnp.exp(4 * c_noise)[:, None]
        variance = sigma**2 + 0.25
        noisy = x.reshape(len(x), -1) * variance**0.5
        denoised = mean + ((noisy - mean) @ vectors * (values / (values + sigma**2))) @ vectors.T
        return ((denoised - 0.25 / variance * noisy) * variance**0.5 / (0.5 * sigma)).reshape(x.shape)


class Pointwise(nn.Module):
    """Trains in a moment, and heeds all that it is given."""

    activation: object = nn.silu

    @nn.compact
    def __call__(self, x, c_noise, labels=None, condition=None, **others):
        h = nn.Dense(4)(x) + c_noise[:, None, None, None]
        h += 0 if labels is None else nn.Dense(4)(nn.one_hot(labels, 16))[:, None, None]
        h += 0 if condition is None else nn.Dense(4)(condition)
        return nn.Dense(x.shape[-1])(self.activation(h))


def train_briefly(data, workdir, *layers, **options):
    config = tiny_config("", {"train.images": 8, "train.dropout": 0}, *layers)
    return edm.train(config, workdir, data=data, **{"backbone": Pointwise()} | options)


@dataclasses.dataclass
class Fields:
    """Temperatures of 16×16 that fall by 30 K from south to north, and vary smoothly by 2 K."""

    length: float = 4

    def __post_init__(self):
        rows, columns = np.mgrid[:16, :16].reshape(2, -1)
        squared = np.subtract.outer(rows, rows) ** 2 + np.subtract.outer(columns, columns) ** 2
        self.mean = 265 + 2.0 * rows
        self.covariance = 4 * np.exp(-squared / (2 * self.length**2)) + 0.004 * np.eye(256)

    def draw(self, count, seed=0):
        flat = np.random.default_rng(seed).multivariate_normal(self.mean, self.covariance, count, method="cholesky")
        return flat.reshape(count, 16, 16, 1).astype(np.float32)

    def model(self, workdir):
        """Its units and σ_max are those that training measures. Its sampler is the default one."""
        trained = train_briefly(self.draw(256), workdir, {"sampler.steps": 18, "sampler.batch": 64})
        unit, (values, vectors) = float(trained.space.codec.unit[0]), np.linalg.eigh(self.covariance)
        weights = {
            "mean": (self.mean - trained.space.codec.mean[0]) * unit,
            "vectors": vectors,
            "values": values * unit**2,
        }
        params = {"backbone": {name: np.float32(array) for name, array in weights.items()}}
        return dataclasses.replace(trained, backbone=Exact(), variables={"params": params})

    def posterior(self, matrix, observed, noise):
        """The mean and the deviation of each cell, given matrix @ y + noise."""
        system = matrix @ self.covariance @ matrix.T + np.diag(np.broadcast_to(noise, len(matrix)) ** 2)
        gain = self.covariance @ matrix.T @ np.linalg.inv(system)
        variance = np.diag(self.covariance - gain @ matrix @ self.covariance)
        return self.mean + gain @ (observed - matrix @ self.mean), np.sqrt(np.maximum(variance, 0))
