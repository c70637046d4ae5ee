"""Uniform and power-law integers, for lengths and ids."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import boxcox, inv_boxcox, zeta

from recbench.errors import UsageError, require_at_least

# Beyond this rank, rejection would change a probability by less than rounding does.
_ALWAYS_ACCEPTED = 2**20


@dataclass(frozen=True)
class Distribution:
    """Integers from `min` to `max`, both included.

    Args:
        max: The largest value, up to 2^62.
        min: The smallest value, and under a power law the likeliest.
        exponent: The k-th value is drawn in proportion to k^-exponent. Leave it out for uniform values.
        tail: What becomes of a power law's mass beyond `max`: `clamp` puts it on `max`, and `truncate`
            drops it and renormalises. The two are very different workloads, so there is no default.
    """

    max: int
    min: int = 0
    exponent: float | None = None
    tail: Literal["clamp", "truncate"] | None = None

    def __post_init__(self) -> None:
        require_at_least(0, min=self.min, exponent=self.exponent)
        if not self.min <= self.max <= 2**62:
            raise UsageError(f"A distribution's max must lie from its min ({self.min}) to 2^62, not {self.max}.")
        if self.exponent is None and self.tail is not None:
            raise UsageError(f"A uniform distribution has no tail to {self.tail}. Add `exponent`, or drop `tail`.")
        if self.exponent is not None and self.tail is None:
            raise UsageError("A power law must say what becomes of its tail. Add `tail: clamp` or `tail: truncate`.")
        if self.tail == "clamp" and self.exponent is not None and self.exponent <= 1:
            raise UsageError(f"Clamping needs an exponent above 1, not {self.exponent}. Use `tail: truncate`.")

    def sample(self, rng: np.random.Generator, size: int) -> np.ndarray:
        if self.exponent is None or self.min == self.max:
            return rng.integers(self.min, self.max, size, endpoint=True)
        count = self.max - self.min + 1
        if self.tail == "truncate":
            return self.min - 1 + _power_law_ranks(rng, self.exponent, count, size)
        clamped = rng.random(size) < zeta(self.exponent, float(count)) / zeta(self.exponent)
        return np.where(clamped, self.max, self.min - 1 + _power_law_ranks(rng, self.exponent, count - 1, size))


def _power_law_ranks(rng: np.random.Generator, exponent: float, count: int, size: int) -> np.ndarray:
    """Ranks in [1, count], by rejection-inversion (Hörmann and Derflinger, 1996).

    It needs no table and cannot overflow, which matters near exponent 1, where the tail is very long.
    """
    power = 1 - exponent  # boxcox(x, power) is the integral of x^-exponent from 1.
    area = rng.uniform(boxcox(1.5, power) - 1, boxcox(count + 0.5, power), size)
    x = inv_boxcox(area, power)
    ranks = np.rint(x).clip(1, count)

    # Rank k owns the last k^-exponent of the area over [k − 0.5, k + 0.5]. What it leaves is widest at k = 2.
    surely_owned = 2 - inv_boxcox(boxcox(2.5, power) - 2**-exponent, power)
    doubtful = np.flatnonzero((ranks - x > surely_owned) & (ranks < _ALWAYS_ACCEPTED))
    k = ranks[doubtful]
    rejected = doubtful[area[doubtful] < boxcox(k + 0.5, power) - k**-exponent]
    result = np.minimum(ranks.astype(np.int64), count)
    if len(rejected):
        result[rejected] = _power_law_ranks(rng, exponent, count, len(rejected))
    return result
