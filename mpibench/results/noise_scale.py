"""The simple gradient noise scale, tr(Σ) / |G|² (McCandlish et al., arXiv:1812.06162, appendix A)."""

import math
from dataclasses import dataclass

import numpy as np

from mpibench.results.arrays import GradientNorms

LEAST_PROBES = 20
_MOST_STRETCHES, _PROBES_PER_STRETCH = 8, 25


@dataclass(frozen=True)
class NoiseScale:
    """In samples, with its 90% interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return "{} samples (90% interval: {} to {})".format(*map(rounded, (self.value, self.low, self.high)))


def rounded(samples: float) -> str:
    return f"{float(f'{samples:.3g}'):,.10g}"


def _students_95(freedom: float) -> float:
    """Abramowitz and Stegun's 26.7.5, as a rank loads no SciPy. Right to 0.001 from 12 degrees of freedom."""
    z = 1.64485
    return z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)


def estimate(norms: GradientNorms) -> NoiseScale | str:
    """Returns the noise scale, or why there is none.

    Numerator and denominator are averaged apart, as each is unbiased by itself.
    """
    norms = _finite(norms)
    if (probes := len(norms.step)) < LEAST_PROBES:
        return f"not enough data: {probes} usable probes, and {LEAST_PROBES} are needed. Train for longer"
    if np.allclose(norms.small_squared_norm, norms.big_squared_norm, 1e-4, 0):
        return "all parts of a batch give the same gradient. Check that the ranks read different samples"
    pairs = np.array(_unbiased(norms))
    noise, signal = pairs.mean(axis=1)
    # Differences between neighbours show the scatter of the probes, without the drift of the training.
    changes = np.diff(pairs)
    (of_noise, shared), (_, of_signal) = changes @ changes.T / (2 * (probes - 1) * probes)
    square = _students_95(2 * (probes - 1) / 3) ** 2
    # Fieller's interval: the ratios r for which noise − r × signal may be zero.
    a, b, c = signal**2 - square * of_signal, noise * signal - square * shared, noise**2 - square * of_noise
    if min(noise, signal, a, c) <= 0:
        return "not enough data: the probes do not bound it. Train for longer, or with larger batches"
    root = math.sqrt(max(0, b * b - a * c))
    return NoiseScale(float(noise / signal), float((b - root) / a), float((b + root) / a))


def stretches(norms: GradientNorms) -> list[GradientNorms]:
    """Returns the course of the training, in parts with equally many probes."""
    norms = _finite(norms)
    parts = min(_MOST_STRETCHES, len(norms.step) // _PROBES_PER_STRETCH)
    return [norms.select(part) for part in np.array_split(np.arange(len(norms.step)), max(1, parts))]


def critical_batch_size(norms: GradientNorms) -> float | None:
    """Returns the noise scale's mean over the run, weighted by the progress that each step makes (appendix
    D).

    At batch size B, a step makes 1 / (1 + noise scale / B) of the progress of one without noise. The result
    is only a lower bound for the critical batch size that a sweep would find.
    """
    if isinstance(whole := estimate(norms), str):
        return None
    samples = steps = 0.0
    for part in stretches(norms):
        noise, signal = (max(0, each.mean()) for each in _unbiased(part))
        if total := signal + noise / part.big_batch_size.mean():
            samples, steps = samples + noise / total, steps + signal / total
    return float(samples / steps) if samples and steps else whole.value


def _unbiased(norms: GradientNorms) -> tuple[np.ndarray, np.ndarray]:
    """Returns each probe's tr(Σ) and |G|², from E|G_B|² = |G|² + tr(Σ) / B."""
    noise = (norms.small_squared_norm - norms.big_squared_norm) / (
        1 / norms.small_batch_size - 1 / norms.big_batch_size
    )
    return noise, norms.big_squared_norm - noise / norms.big_batch_size


def _finite(norms: GradientNorms) -> GradientNorms:
    """A loss scale overflows now and then, on purpose."""
    return norms.select((np.abs(norms.small_squared_norm) < 1e38) & (np.abs(norms.big_squared_norm) < 1e38))
