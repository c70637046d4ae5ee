"""Random integers, for lengths and ids."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal

import numpy as np
from scipy.special import boxcox, inv_boxcox, log_ndtr, ndtri_exp, zeta

from recbench.errors import UsageError, require_at_least

LARGEST = 2**62

# Beyond this rank, rejection would change a probability by less than rounding does.
_ALWAYS_ACCEPTED = 2**20
_RANKS_SUMMED = 64
_FEWEST_LOOKED_UP = 2048
# A table's margins: so many times the largest error that was seen, and this share of each value for rounding.
_SAFETY, _ROUNDING = 4, 1e-13


@dataclass(frozen=True)
class Distribution:
    """Integers from `min` to `max`, both included. They are uniform, unless one of the laws below is given.

    Args:
        max: The largest value, up to 2^62.
        min: The smallest value, and under a power law the likeliest.
        exponent: For a power law: the k-th value is drawn in proportion to (k + shift)^-exponent.
        tail: What becomes of the mass of a power law or log-normal beyond `max`: `clamp` puts it on `max`, and
            `truncate` drops it and renormalises. The two are very different workloads, so there is no default.
        shift: Flattens a power law's head, so that about this many of the first values are almost equally likely.
        median: For a log-normal: its median, before its mass below `min` is dropped and its tail is cut.
        sigma: The standard deviation of that log-normal's logarithm.
        cumulative: For any other shape: rising pairs of a value and the share of draws that are at most that value.
            Between them, and on to `min` and `max`, the share grows evenly with the value's logarithm.
    """

    max: int
    min: int = 0
    exponent: float | None = None
    tail: Literal["clamp", "truncate"] | None = None
    shift: float | None = None
    median: float | None = None
    sigma: float | None = None
    cumulative: list[tuple[int, float]] | None = None

    def __post_init__(self) -> None:
        require_at_least(0, min=self.min, exponent=self.exponent, shift=self.shift)
        require_at_least(1e-6, median=self.median, sigma=self.sigma)
        if not self.min <= self.max <= LARGEST:
            raise UsageError(f"A distribution's max must lie from its min ({self.min}) to 2^62, not {self.max}.")
        if not np.isfinite([each or 0 for each in (self.exponent, self.shift, self.median, self.sigma)]).all():
            raise UsageError("A distribution's exponent, shift, median and sigma must be finite.")
        laws = [name for name in ("exponent", "median", "cumulative") if getattr(self, name) is not None]
        if len(laws) > 1:
            raise UsageError(f"A distribution has one law, not both `{laws[0]}` and `{laws[1]}`. Set one to null.")
        if (self.median is None) != (self.sigma is None):
            raise UsageError("A log-normal distribution needs both `median` and `sigma`.")
        if self.shift and self.exponent is None:
            raise UsageError("Only a power law has a shift. Add `exponent`, or drop `shift`.")
        self._check_tail()
        if self.cumulative is not None:
            values, shares = self._knots()
            if not ((np.diff(values) > 0).all() and (np.diff(shares) >= 0).all()):
                raise UsageError(
                    f"`cumulative` needs values that rise from min ({self.min}) to below max ({self.max}), "
                    "each with a share from 0 to 1 that is no less than the one before."
                )

    @property
    def family(self) -> str:
        if self.min == self.max:
            return "constant"
        if self.exponent is not None:
            return "shifted power law" if self.shift else "power law"
        return "log-normal" if self.median else "uniform" if self.cumulative is None else "piecewise"

    def settings(self) -> dict[str, Any]:
        """What a config has to say for it."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def sample(self, rng: np.random.Generator, size: int, compiled: bool = False) -> np.ndarray:
        """With `compiled`, which needs Numba, a power law gives the same values several times as fast."""
        self.fill(rng, values := np.empty(size, np.int64), compiled)
        return values

    def fill(self, rng: np.random.Generator, out: np.ndarray, compiled: bool = False) -> None:
        """Like `sample`, into a contiguous array of int64."""
        if self.family == "constant":
            out[:] = self.min
        elif self.exponent is None:
            out[:] = self._sample_directly(rng, len(out))
        elif self.tail == "truncate":
            _sampler(self.exponent, self.shift or 0, self.min, self.max).fill(rng, out, compiled)
        else:
            sampler = _sampler(self.exponent, self.shift or 0, self.min, self.max - 1)
            clamped = rng.random(len(out)) < sampler.law.share_from(sampler.count + 1)
            sampler.fill(rng, out, compiled)
            np.putmask(out, clamped, self.max)

    def _sample_directly(self, rng: np.random.Generator, size: int) -> np.ndarray:
        if self.family == "uniform":
            return rng.integers(self.min, self.max, size, endpoint=True)
        if self.median and self.sigma:
            above_min, above_max = self._log_normal_ends()
            above = above_min + np.log1p(rng.random(size) * np.expm1(above_max - above_min))
            logarithms = np.log(self.median) - self.sigma * ndtri_exp(above)
            drawn = np.rint(np.exp(logarithms.clip(max=np.log(LARGEST))))
        else:
            values, shares = self._knots()
            drawn = np.ceil(np.exp(np.interp(rng.random(size), shares, np.log(values + 2))) - 2)
        return drawn.astype(np.int64).clip(self.min, self.max)

    def cdf(self, values: np.ndarray) -> np.ndarray:
        """The share of draws that are at most each of those integers, which lie from `min` to `max`."""
        ranks, count = values - self.min + 1, self.max - self.min + 1
        if self.family in ("constant", "uniform"):
            return ranks / count
        if self.exponent is not None:
            law = _PowerLaw(self.exponent, self.shift or 0)
            if self.tail == "truncate":
                shares = law.weight_to(ranks) / law.weight_to(np.array([count]))
            else:
                shares = 1 - law.share_from(ranks + 1)
        elif self.median:
            above_min, above_max = self._log_normal_ends()
            shares = np.expm1(self._log_share_above(values + 0.5) - above_min) / np.expm1(above_max - above_min)
        else:
            knots, at_knots = self._knots()
            shares = np.interp(np.log(values + 2), np.log(knots + 2), at_knots)
        return np.where(values == self.max, 1, shares)

    def _check_tail(self) -> None:
        has_tail = self.exponent is not None or self.median is not None
        if self.tail and not has_tail:
            raise UsageError(f"This distribution has no tail to {self.tail}. Add `exponent`, or drop `tail`.")
        if has_tail and not self.tail:
            law = "log-normal" if self.median else "power law"
            raise UsageError(f"A {law} must say what becomes of its tail. Add `tail: clamp` or `tail: truncate`.")
        if self.tail == "clamp" and self.exponent is not None and self.exponent <= 1:
            raise UsageError(f"Clamping needs an exponent above 1, not {self.exponent}. Use `tail: truncate`.")
        if self.median and np.subtract(*self._log_normal_ends()) == 0:
            raise UsageError(f"A log-normal with a median of {self.median} never gets down to max ({self.max}).")

    def _knots(self) -> np.ndarray:
        return np.array([(self.min - 1, 0), *(self.cumulative or []), (self.max, 1)], float).T

    def _log_normal_ends(self) -> tuple[float, float]:
        above_min, above_max = self._log_share_above(np.array([self.min - 0.5, self.max + 0.5]))
        return above_min, -np.inf if self.tail == "clamp" else above_max

    def _log_share_above(self, values: np.ndarray) -> np.ndarray:
        """Of the uncut log-normal. In logarithms, as `min` may lie far out in its tail."""
        return log_ndtr(-np.log(values.clip(min=1e-100) / self.median) / self.sigma)


@dataclass(frozen=True)
class _PowerLaw:
    """Rank k, from 1, has a weight in proportion to (k + shift)^-exponent."""

    exponent: float
    shift: float

    def share_from(self, ranks: np.ndarray | int) -> np.ndarray:
        """Of the uncut law, which needs an exponent above 1."""
        return zeta(self.exponent, ranks + float(self.shift)) / zeta(self.exponent, 1 + self.shift)

    def weight_to(self, ranks: np.ndarray) -> np.ndarray:
        """Summed over the first ranks, and integrated over the rest."""
        summed = np.minimum(ranks, _RANKS_SUMMED).astype(np.int64)
        head = np.cumsum(self.weight(np.arange(1, _RANKS_SUMMED + 1)))
        return head[summed - 1] + (self.area_to(ranks + 0.5) - self.area_to(summed + 0.5))

    def weight(self, x: np.ndarray | float) -> np.ndarray | float:
        return ((x + self.shift) / (1 + self.shift)) ** -self.exponent

    def area_to(self, x: np.ndarray | float) -> np.ndarray:
        """The weight's integral from 1."""
        return (1 + self.shift) * boxcox((x + self.shift) / (1 + self.shift), 1 - self.exponent)

    def end_of(self, area: np.ndarray) -> np.ndarray:
        return (1 + self.shift) * inv_boxcox(area / (1 + self.shift), 1 - self.exponent) - self.shift


class _Sampler:
    """Draws a power law's values by rejection-inversion (Hörmann and Derflinger, 1996).

    It cannot overflow, which matters near exponent 1, where the tail is very long. Its formula is slow, so many draws
    are first looked up in a table that approximates it. Those too close to call are left to the formula, and so the
    table changes no value.
    """

    def __init__(self, law: _PowerLaw, first: int, count: int) -> None:
        self.law, self.first, self.count = law, first, count
        self._least_area = law.area_to(1.5) - 1
        self._areas = law.area_to(count + 0.5) - self._least_area
        # Rank k owns as much as its weight of the area over [k − 0.5, k + 0.5]. What it leaves is widest at k = 2.
        self._surely_owned = 2 - law.end_of(self._owned_from(2))

    def fill(self, rng: np.random.Generator, out: np.ndarray, compiled: bool) -> None:
        if compiled and len(out) >= _FEWEST_LOOKED_UP and type(rng.bit_generator) is np.random.PCG64:
            from recbench.data.loops import look_up_draws  # Only now, as `describe` runs without Numba.

            left, uniforms = look_up_draws(rng, self._table, self.first - 1, out)
            out[left] = self._by_formula(rng, uniforms)
        else:
            out[:] = self._by_formula(rng, rng.random(len(out)))

    def _by_formula(self, rng: np.random.Generator, uniforms: np.ndarray) -> np.ndarray:
        area = self._least_area + self._areas * uniforms
        x = self.law.end_of(area)
        ranks = np.minimum(np.maximum(np.rint(x), 1), self.count)
        values = np.minimum(ranks.astype(np.int64), self.count) + (self.first - 1)
        doubtful = ((ranks - x > self._surely_owned) & (ranks < _ALWAYS_ACCEPTED)).nonzero()[0]
        if len(doubtful) and len(rejected := doubtful[area[doubtful] < self._owned_from(ranks[doubtful])]):
            values[rejected] = self._by_formula(rng, rng.random(len(rejected)))
        return values

    def _owned_from(self, ranks: np.ndarray | int) -> np.ndarray:
        return self.law.area_to(ranks + 0.5) - self.law.weight(ranks)

    @cached_property
    def _table(self) -> np.ndarray:
        """For each equal part of [0, 1): a cubic for x + 0.5, and between which fractions of that its floor is sure."""
        from recbench.data.loops import TABLE_BITS

        fitted, checked = (1 - np.cos(np.pi * np.arange(1, 8, 2) / 8)) / 2, np.linspace(0, 1, 9)
        with np.errstate(all="ignore"):  # Where the formula overflows, the bounds are NaN, and no draw is sure.
            uniforms = (np.arange(2**TABLE_BITS)[:, None] + np.append(fitted, checked)) / 2**TABLE_BITS
            at_fitted, x = np.hsplit(self.law.end_of(self._least_area + self._areas * uniforms), [len(fitted)])
            cubics = np.einsum("rp,cp->rc", at_fitted + 0.5, np.linalg.inv(np.vander(fitted)))
            error = np.abs(np.einsum("rc,pc->rp", cubics, np.vander(checked, 4)) - 0.5 - x).max(axis=1)
            slope = (abs(self._least_area) + self._areas) / self.law.weight(x[:, -1])
            margin = _SAFETY * error + _ROUNDING * (x[:, -1] + self.law.shift + 1 + slope)
            least = np.maximum(np.floor(x[:, 0]), 2)  # The first rank is never rejected, and later ones ever less.
            rejected = np.maximum(self.law.end_of(self._owned_from(least)) - (least - 0.5), 0)
            return np.column_stack([cubics, rejected + 2 * margin, 1 - margin])


@lru_cache(maxsize=1024)
def _sampler(exponent: float, shift: float, first: int, last: int) -> _Sampler:
    return _Sampler(_PowerLaw(exponent, shift), first, last - first + 1)
