"""Power spectra, averaged over rings of wavenumber."""

import functools

import numpy as np
import scipy.fft

_MOST_RINGS = 24


class Rings:
    """For examples of one size. The rings widen with the wavenumber, which is in cycles a cell and at most ½."""

    def __init__(self, size: tuple[int, ...], periodic: tuple[int, ...]) -> None:
        # Hann's window, where the two ends of an axis do not meet.
        windows = [np.ones(n) if axis in periodic else np.hanning(n + 2)[1:-1] for axis, n in enumerate(size)]
        self._taper = functools.reduce(np.multiply.outer, windows)[..., None]
        k = np.sqrt(functools.reduce(np.add.outer, (np.fft.fftfreq(n) ** 2 for n in size))).ravel()
        edges = np.unique(np.geomspace(1, max(size) // 2 + 1, _MOST_RINGS + 1).round()) - 0.5
        rings = np.digitize(k * max(size), edges)
        self._modes = np.flatnonzero((rings > 0) & (rings < len(edges)))
        self._rings = np.unique(rings[self._modes], return_inverse=True)[1]
        self.wavenumbers = self._ring_means(k)

    def _ring_means(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._rings, values[self._modes]) / np.bincount(self._rings)

    def power(self, examples: np.ndarray, valid: np.ndarray) -> np.ndarray:
        """(channels, rings), averaged over the examples. White noise has its variance in every ring."""
        axes, weights = tuple(range(1, examples.ndim - 1)), self._taper * valid
        present = np.where(valid, examples, 0)
        means = present.sum(axes, keepdims=True) / np.maximum(valid[None].sum(axes, keepdims=True), 1)
        power = np.mean(np.abs(scipy.fft.fftn((present - means) * weights, axes=axes)) ** 2, axis=0)
        power, energies = (each.reshape(-1, examples.shape[-1]).T for each in (power, weights**2))
        return np.array([self._ring_means(row) for row in power]) / np.maximum(
            energies.sum(axis=1, keepdims=True), 1e-30
        )
