"""What a series says of one size: a time with its error, or why it gives none."""

import math
from dataclasses import dataclass

from mpibench.advice.step_model import Parts

Z90 = 1.645
FURTHEST = 8  # times the largest measured size; beyond it is speculation


@dataclass(frozen=True)
class Prediction:
    workers: int
    nodes: int | None
    seconds_per_sample: float
    error: float  # the standard deviation of its logarithm
    measured: bool
    speculation: bool
    parts: Parts | None = None

    @property
    def spread(self) -> tuple[float, float]:
        """The factors from its speed to the ends of a 90% interval. Surprises are more often slow ones."""
        skew = 0 if self.measured else 0.15
        return math.exp(-Z90 * self.error * (1 + skew)), math.exp(Z90 * self.error * (1 - skew))


@dataclass(frozen=True)
class Declined:
    workers: int
    reason: str
    settles: str | None = None  # the cheapest run that would answer it
