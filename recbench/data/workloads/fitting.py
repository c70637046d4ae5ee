"""Measures lengths and the skew of ids, and finds the simplest distribution that reproduces a log's."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.optimize import least_squares
from scipy.special import gammaln, softmax, xlogy

from recbench.data.workloads.distribution import Distribution

TOP_PERCENTS = (0.1, 1, 10, 50)

_CLOSE = 0.03
"""A fit within this share of the source's figures is taken, without trying laws of more parameters."""
_SKEW_TOLERANCES = np.array([_CLOSE, 0.25, _CLOSE, 0.1, 0.1])
"""The same, for the number of distinct ids and then each of the top shares."""
_SKEW_WEIGHTS = np.array([1, 1, 4, 1, 1])
"""Where no law fits throughout, the top 1% comes first."""
_WORTH_A_PARAMETER = 0.8
"""The share of a simpler law's error that another has to get below."""
_MAX_EXPONENT = 8
_MOST_IDS_PER_SEEN = 30
"""So that static tables stay of a size with the log."""
_MOST_IDS_PER_UNIQUE = 1000
"""For ids that hardly ever repeat."""
_LENGTHS_DRAWN = 400_000
_KNOT_SHARES = (*np.linspace(0, 0.95, 20), 0.975, 0.99, 0.999, 0.9999, 1)
_HEAVY_VALUE = 0.01
_SHORT = 12
"""Up to this length, a percentile that is off by one is off by too much."""
_RANK_BINS = 200
_COUNTS_PER_BIN = 32


@dataclass(frozen=True)
class Skew:
    """How events are spread over ids."""

    events: int
    distinct: float
    top_shares: dict[float, float]
    """By percent: the share of the events that fall on so many of the distinct ids, rounded up."""

    @classmethod
    def of(cls, counts: np.ndarray) -> Self:
        """From the events of each id."""
        covered = np.sort(counts[counts > 0])[::-1].cumsum()
        shares = {percent: covered[_top_count(len(covered), percent) - 1] / covered[-1] for percent in TOP_PERCENTS}
        return cls(int(covered[-1]), len(covered), shares)

    def scaled(self, factor: float) -> Self:
        return replace(self, events=max(1, round(self.events * factor)), distinct=max(1, round(self.distinct * factor)))

    def figures(self) -> dict[str, float]:
        shares = {f"top_{percent}_percent_share": float(share) for percent, share in self.top_shares.items()}
        return {"distinct": round(self.distinct), **shares}


def length_figures(lengths: np.ndarray) -> dict[str, float]:
    percentiles = {f"p{percent}": float(np.percentile(lengths, percent)) for percent in (10, 50, 90, 99)}
    return {"min": int(lengths.min()), **percentiles, "max": int(lengths.max()), "mean": float(lengths.mean())}


def fit_lengths(lengths: np.ndarray) -> Distribution:
    """A law whose draws have the median, P90 and mean of `lengths`, and their whole shape, or else a piecewise one."""
    source = length_figures(lengths)
    noise = 1.36 / np.sqrt(len(lengths))  # The Kolmogorov-Smirnov distance that chance passes once in 20 times.
    short = np.arange(lengths.min(), min(lengths.max(), _SHORT + 1))
    for law in _length_laws(lengths):
        shares = law.cdf(short)
        if (
            ks_distance(law, lengths) <= np.clip(noise, 0.02, 0.05)
            and (_settled(short, shares, lengths) == shares).all()
        ):
            drawn = drawn_length_figures(law)
            if all(abs(drawn[name] - source[name]) <= _CLOSE * source[name] for name in ("p50", "p90", "mean")):
                return law
    return _piecewise(lengths)


def drawn_length_figures(law: Distribution) -> dict[str, float]:
    return length_figures(law.sample(np.random.default_rng(0), _LENGTHS_DRAWN))


def ks_distance(law: Distribution, lengths: np.ndarray) -> float:
    """The widest gap between the two cumulative distributions."""
    seen = np.unique(lengths)
    values = np.union1d(seen, seen[1:] - 1)
    return float(np.abs(law.cdf(values) - _shares_up_to(values, lengths)).max())


def fit_ids(source: Skew) -> Distribution:
    """A law of which as many draws as the source has events show the source's skew.

    A sparse log has seen only some of the ids, and those more often than their due. So it is the draws that must
    match, not the probabilities, and the law may have more ids than the log.
    """
    best, least = Distribution(0), np.inf
    for law in _id_laws(source):
        errors = _skew_errors(expected_skew(law, source.events), source)
        if np.abs(errors).max() <= 1:
            return law
        if (error := math.hypot(*errors * _SKEW_WEIGHTS)) < _WORTH_A_PARAMETER * least:
            best, least = law, error
    return best


def expected_skew(law: Distribution, events: int, like: Skew | None = None) -> Skew:
    """Of that many draws, without making them. Ids of like rank are binned, and each one's count is Poisson.

    A top share jumps where one more id is rounded into it. With `like`, it is taken over the same part of the ids as
    there, which a solver can follow.
    """
    ends = np.unique(np.geomspace(1, law.max - law.min + 1, _RANK_BINS).round().astype(np.int64))
    ends = np.union1d(ends, [value - law.min + 1 for value, _ in law.cumulative or []]).astype(np.int64)
    ids = np.diff(ends, prepend=0)[:, None]
    rates = (events * np.diff(law.cdf(law.min - 1 + ends), prepend=0)[:, None] / ids).clip(min=1e-300)
    spread = np.sqrt(rates)
    counts = np.floor(rates - 5 * spread).clip(min=0) + np.ceil(spread / 3) * np.arange(_COUNTS_PER_BIN)
    having = ids * softmax(xlogy(counts, rates) - gammaln(counts + 1), axis=1)  # [bins, counts]: how many ids

    order = np.argsort(-counts, axis=None)[: np.count_nonzero(counts)]
    ranks = np.append(0, having.ravel()[order].cumsum())
    covered = np.append(0, (having * counts).ravel()[order].cumsum())
    distinct = max(1, ranks[-1])
    counted = like.distinct if like else distinct
    tops = {top: _top_count(counted, top) * distinct / counted for top in TOP_PERCENTS}
    return Skew(events, distinct, {top: np.interp(rank, ranks, covered) / covered[-1] for top, rank in tops.items()})


def _length_laws(lengths: np.ndarray) -> Iterator[Distribution]:
    """Simplest first."""
    low, high = int(lengths.min()), int(lengths.max())
    yield Distribution(high, low)
    values = np.unique(np.quantile(lengths, np.linspace(0, 1, 201), method="inverted_cdf"))
    shares, median = _shares_up_to(values, lengths), max(1, float(np.median(lengths)))
    capped = (lengths == high).mean() > _HEAVY_VALUE

    def errors(law: Distribution) -> np.ndarray:
        return law.cdf(values) - shares

    for tail in ("truncate", "clamp") if capped else ("truncate",):
        power_law = Distribution(high, low, 2, tail)
        exponent = (1.01 if tail == "clamp" else 0, 1.5, _MAX_EXPONENT)
        yield _solve(errors, lambda x, law=power_law: replace(law, exponent=x), exponent)
        yield _solve(
            errors,
            lambda middle, sigma, law=power_law: replace(law, exponent=None, median=np.exp(middle), sigma=sigma),
            (-3, np.log(median), np.log(high + 1)),
            (0.02, 1, 5),
        )
        yield _solve(
            errors,
            lambda x, shift, law=power_law: replace(law, exponent=x, shift=np.expm1(shift)),
            exponent,
            (0, np.log1p(median), np.log1p(100 * high)),
        )


def _piecewise(lengths: np.ndarray) -> Distribution:
    """Exact at each knot. A value that is common, or the first after a gap, has another knot just below it."""
    low, high = int(lengths.min()), int(lengths.max())
    knots = np.quantile(lengths, _KNOT_SHARES, method="inverted_cdf")
    common = _shares_up_to(knots, lengths) - _shares_up_to(knots - 1, lengths) > _HEAVY_VALUE
    seen = np.unique(lengths)
    gaps = np.flatnonzero(seen[1:] > 2 * seen[:-1])
    values = np.unique([*range(_SHORT + 1), *knots, *(knots[common] - 1), *seen[gaps], *(seen[gaps + 1] - 1)])
    values = values[(low <= values) & (values < high)]
    shares = _settled(values, _shares_up_to(values, lengths), lengths)
    pairs = zip(values.tolist(), shares.round(7).tolist(), strict=True)
    return Distribution(high, low, cumulative=list(pairs))


def _settled(values: np.ndarray, shares: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Cumulative shares, moved clear of a short median or P90, so that chance does not tip an epoch's by one."""
    for share in (0.5, 0.9):
        if (percentile := np.quantile(lengths, share, method="inverted_cdf")) <= _SHORT:
            margin = min(0.02, 3 * math.sqrt(share * (1 - share) / len(lengths)))
            shares = np.where(values < percentile, shares.clip(max=share - margin), shares.clip(min=share + margin))
    return shares


def _id_laws(source: Skew) -> Iterator[Distribution]:
    """Simplest first. A law's `size` is the logarithm of its ids for each one that the source has seen."""
    seen = round(source.distinct)
    size, exponent = (0, 0.1, np.log(_MOST_IDS_PER_SEEN)), (0, 0.8, _MAX_EXPONENT)

    def errors(law: Distribution) -> np.ndarray:
        return _skew_errors(expected_skew(law, source.events, like=source), source) * _SKEW_WEIGHTS

    def build(size: float, exponent: float | None = None, shift: float = 0) -> Distribution:
        last = round(seen * np.exp(size)) - 1
        return Distribution(last, 0, exponent, None if exponent is None else "truncate", np.expm1(shift) or None)

    yield build(0)
    yield _solve(errors, build, size)
    yield _solve(errors, lambda exponent: build(0, exponent), exponent)
    yield _solve(errors, build, size, exponent)
    for head in (0.001, 0.05):
        shift = (0, np.log1p(head * seen), np.log1p(100 * seen))
        yield _solve(errors, lambda exponent, shift: build(0, exponent, shift), exponent, shift)
        yield _solve(errors, build, size, (0, 1.5, _MAX_EXPONENT), shift)

    heads = {
        _top_count(seen, top) - 1: share for top, share in source.top_shares.items() if _top_count(seen, top) < seen
    }

    def piecewise(size: float, *weights: float) -> Distribution:
        shares = softmax([*weights, 0]).cumsum().round(7).tolist()
        return replace(build(size), cumulative=list(zip(heads, shares, strict=False)))

    pieces = np.diff([0, *heads.values(), 1]).clip(min=1e-6)
    weights = [(first - 8, first, first + 8) for first in np.log(pieces[:-1] / pieces[-1])]
    yield _solve(errors, piecewise, size, *weights)
    if seen > 0.9 * source.events:
        yield _solve(errors, build, (0, 5, np.log(_MOST_IDS_PER_UNIQUE)))


def _skew_errors(expected: Skew, source: Skew) -> np.ndarray:
    """In units of their tolerances."""
    ratios = [expected.top_shares[top] / source.top_shares[top] for top in TOP_PERCENTS]
    return np.log([expected.distinct / source.distinct, *ratios]) / _SKEW_TOLERANCES


def _solve(
    errors: Callable[[Distribution], np.ndarray], build: Callable[..., Distribution], *parameters: Sequence[float]
) -> Distribution:
    """The law with the least squared errors. Each parameter is its lowest, first and highest value."""
    lowest, first, highest = np.array(parameters, float).T
    # Each is shifted to start at 1, as its steps are relative, and have to be wide enough to change a count of ids.
    found = least_squares(
        lambda shifted: errors(build(*(shifted - 1 + lowest))),
        first - lowest + 1,
        bounds=(1, highest - lowest + 1),
        diff_step=0.005,
        max_nfev=40,
        ftol=1e-3,
    )
    law = build(*(found.x - 1 + lowest))
    rounded: dict[str, Any] = {name: float(f"{x:.5g}") for name, x in vars(law).items() if isinstance(x, float)}
    return replace(law, **rounded)


def _shares_up_to(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return np.bincount(lengths).cumsum()[values] / len(lengths)


def _top_count(distinct: float, percent: float) -> int:
    return max(1, math.ceil(round(distinct) * percent / 100))
