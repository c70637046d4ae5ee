"""Finds the steps and the drifts in a series of noisy values.

ruptures gives the best staircases for a range of penalties. It takes the noise to be independent, and would cut a slope
into stairs. So its staircases are then judged, and simplified, under a model that knows slopes, and noise that lingers
from one value to the next as a machine's load does.
"""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import bdtrc, stdtrit

from recbench.errors import UsageError, pip_command

LEAST_VALUES = 6
_LEAST_NOISE = 0.001
"""As a share. Memory may not vary at all, and every rounding would be a change."""
_CLIPPED_AT, _STANDS_OUT_AT = 3, 6
"""In standard deviations."""
_SHORTEST_DRIFT, _SHORTEST_SPELL = 6, 12
_MOST_MOVES = 16
"""In one fit, whose time grows with their third power."""
_KNOTS = 40
_CORRELATIONS = np.array([0, 0.2, 0.35, 0.5, 0.6, 0.7, 0.8, 0.87, 0.93, 0.97])
# These are in twice the log likelihood. benchmarks/history_accuracy.py measures the rates that they give.
_PRICE_OF_A_MOVE, _PRICE_OF_CORRELATION = 5, 2
_EXTRA_PRICE_OF_A_DRIFT = (-2, 2, 5)  # By how many of its ends lie inside the series.
_PLAUSIBLE_PLACE = 7.35  # The 95% bound for the place of a change point (Siegmund, 1988).
_CLEAR_KIND = 4


class Move(NamedTuple):
    """From the level at one index to that at a later one, in a straight line."""

    start: int
    end: int

    @property
    def is_step(self) -> bool:
        return self.end == self.start + 1


@dataclass(frozen=True)
class Shift:
    move: Move
    before: float
    after: float
    """For a drift, without the steps that lie within it."""
    interval: tuple[float, float]
    """Of `after`, at 95%."""
    places: tuple[int, int]
    """The first and the last index at which a step may well have ended."""
    is_clear: bool
    """False if the other kind, a drift for a step or a step for a drift, fits about as well."""


@dataclass(frozen=True)
class Shifts:
    shifts: list[Shift]
    levels: list[float]
    outliers: list[int]
    noise: float
    """The standard deviation around the levels: as a share if `is_relative`, or else in the values' unit."""
    is_relative: bool
    correlation: float
    """Of the noise of neighbours."""


def find_shifts(values: Sequence[float]) -> Shifts:
    """It takes at least LEAST_VALUES."""
    is_relative = min(values) > 0
    unit = 1.0 if is_relative else max(map(abs, values)) or 1.0
    raw = np.log(values) if is_relative else np.asarray(values) / unit
    centre = float(np.median(raw))
    raw = raw - centre

    def restored(level: float) -> float:
        return math.exp(centre + level) if is_relative else round(float(centre + level), 6) * unit

    scales = _noise_scales(raw)
    series = _without_outliers(raw, scales)
    levels, shifts, fits = np.zeros(len(raw)), [], list(_fits(series, scales))
    for offset, fit in fits:
        levels[offset : offset + len(fit.levels)] = fit.levels
        for move, size, error in zip(fit.moves, fit.sizes, fit.errors, strict=True):
            before, margin = fit.levels[move.start], stdtrit(fit.freedom, 0.975) * error
            interval = restored(before + size - margin), restored(before + size + margin)
            (earliest, latest), is_clear = _doubts(fit, move)
            placed, places = Move(offset + move.start, offset + move.end), (offset + earliest, offset + latest)
            shifts.append(Shift(placed, restored(before), restored(before + size), interval, places, is_clear))
    noise = math.sqrt(np.sum((series - levels) ** 2) / sum(fit.freedom for _, fit in fits))
    outliers = np.flatnonzero(abs(raw - levels) > _STANDS_OUT_AT * np.maximum(noise, scales)).tolist()
    correlation = max(fit.correlation for _, fit in fits)
    return Shifts(shifts, list(map(restored, levels)), outliers, noise * unit, is_relative, correlation)


def _segmenter(series: np.ndarray, shortest: int) -> Any:
    """Its `predict(pen=...)` gives the ends of the segments with the least squares, at a penalty for each."""
    try:
        from ruptures import KernelCPD  # Here, as only `history` needs it.
    except ModuleNotFoundError as error:
        advice = f"Run: {pip_command('install', 'ruptures>=1.1.10')}"
        if sys.version_info >= (3, 14):
            advice = "It has no release for this Python. Read the store from Python 3.11 to 3.13."
        raise UsageError(f"{error.name} is not installed, and `recbench history` needs it. {advice}") from None
    return KernelCPD(kernel="linear", min_size=shortest).fit(series)


def _noise_scales(series: np.ndarray) -> np.ndarray:
    """Each value's standard deviation, as a machine has quiet and busy spells. Neighbours' differences miss shifts."""
    sizes = abs(np.diff(series))
    ends = [len(sizes)]
    if len(sizes) >= 2 * _SHORTEST_SPELL:
        ranks = np.searchsorted(np.sort(sizes), sizes) / len(sizes)  # Their variance is 1/12, whatever the tails.
        ends = _segmenter(ranks * math.sqrt(12), _SHORTEST_SPELL).predict(pen=3 * math.log(len(sizes)))
    spells = np.split(sizes, ends[:-1])
    # Three in four differences are within 1.627 standard deviations.
    scales = [np.full(len(spell), np.quantile(spell, 0.75, method="lower") / 1.627) for spell in spells]
    return np.maximum(np.pad(np.concatenate(scales), (1, 0), "edge"), _LEAST_NOISE)


def _without_outliers(series: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Pulls each value towards the median around it. The more are far off, the more in a row may be so by chance."""
    count, reach = len(series), 2
    share = max(np.sum(abs(series - _running_median(series, reach)) > _CLIPPED_AT * scales) - 2, 0) / count
    while count * bdtrc(reach, 2 * reach + 1, share) > 0.02 and 8 * reach < count:
        reach += 1
    usual = _running_median(series, reach)
    return np.clip(series, usual - _CLIPPED_AT * scales, usual + _CLIPPED_AT * scales)


def _running_median(series: np.ndarray, reach: int) -> np.ndarray:
    return np.pad(np.median(sliding_window_view(series, 2 * reach + 1), axis=1), reach, "edge")


def _fits(series: np.ndarray, scales: np.ndarray, offset: int = 0) -> Iterator[tuple[int, "_Fit"]]:
    """One for the whole series, unless it has so many moves that it takes parts, each with the index of its start."""
    reach = _SHORTEST_SPELL // 2  # A spell's ends are not known to the value.
    loudest = sliding_window_view(np.pad(scales, reach, "edge"), 2 * reach + 1).max(axis=1)
    loudness = np.maximum(loudest**2 / np.mean(scales**2), 1)
    staircases = (_Fit(series, loudness, moves) for moves in _staircases(series / math.sqrt(np.mean(scales**2))))
    best = min(staircases, key=lambda fit: fit.cost)
    if len(best.moves) <= _MOST_MOVES:
        yield offset, _simplified(best)
        return
    middle = best.moves[len(best.moves) // 3 : -len(best.moves) // 3]
    left, right = max(pairwise(middle), key=lambda pair: pair[1].start - pair[0].end)
    cut = (left.end + right.start) // 2
    yield from _fits(series[: cut + 1], scales[: cut + 1], offset)
    yield from _fits(series[cut:], scales[cut:], offset + cut)


def _staircases(standardized: np.ndarray) -> Iterator[list[Move]]:
    """From many steps down to none."""
    segmenter, penalty = _segmenter(standardized, 1), 2 * math.log(len(standardized))
    while ends := segmenter.predict(pen=penalty)[:-1]:
        yield [Move(int(end) - 1, int(end)) for end in ends]
        penalty *= 2
    yield []


class _Fit:
    """Least squares for the sizes of given moves, under first-order autoregressive noise. A lower cost is better."""

    def __init__(self, series: np.ndarray, loudness: np.ndarray, moves: Sequence[Move]) -> None:
        """`loudness` is each value's variance over the mean one, where that is more."""
        self.series, self.loudness, self.moves = series, loudness, sorted(moves)
        count = len(series)
        starts, ends = np.array([(-2, -1), *self.moves]).T  # The first is the constant.
        self._design = np.clip((np.arange(count)[:, None] - starts) / (ends - starts), 0, 1)
        self.freedom = max(count - len(starts), 1)

        # The products of the whitened columns are a quadratic in the correlation, so all are tried at once.
        columns, each = np.column_stack([self._design, series]), _CORRELATIONS[:, None, None]
        lagged = columns[1:].T @ columns[:-1]
        products = columns.T @ columns - each * (lagged + lagged.T) + each**2 * (columns[1:-1].T @ columns[1:-1])
        normal = products[:, :-1, :-1] + 1e-10 * np.eye(len(starts))
        solved = np.linalg.solve(normal, products[:, :-1, -1:])[..., 0]
        squares = products[:, -1, -1] - np.sum(solved * products[:, :-1, -1], axis=1)
        squares = np.maximum(squares, count * _LEAST_NOISE**2)
        costs = (count - 2) * np.log(squares) - np.log1p(-(_CORRELATIONS**2))
        costs += _PRICE_OF_CORRELATION * (_CORRELATIONS > 0)
        best = int(costs.argmin())
        scarcity = (count - 3) / max(count - 2 - len(moves), 0.5)  # A few values are soon fitted exactly.
        self.cost = float(costs[best] + scarcity * self.prices(starts[1:], ends[1:]).sum())
        self.correlation, self.variance = float(_CORRELATIONS[best]), float(squares[best]) / self.freedom
        self._normal, self.sizes, self.levels = normal[best], solved[best, 1:], self._design @ solved[best]

    @property
    def errors(self) -> np.ndarray:
        loudness = [self.loudness[move.start : move.end + 1].mean() for move in self.moves]
        return np.sqrt(self.variance * np.diag(np.linalg.inv(self._normal))[1:] * loudness)

    def prices(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """What each has to gain. A drift over the whole series has no place to choose, and costs least."""
        count, sums = len(self.series), np.cumsum(self.loudness)
        free_ends = np.add(starts > 0, ends < count - 1, dtype=int)
        extra = np.where(ends == starts + 1, 0, np.take(_EXTRA_PRICE_OF_A_DRIFT, free_ends))
        return (2 * math.log(count) + _PRICE_OF_A_MOVE + extra) * (sums[ends] - sums[starts]) / (ends - starts)

    def changed(self, without: Sequence[Move] = (), added: Sequence[Move] = ()) -> "_Fit":
        return _Fit(self.series, self.loudness, [*(move for move in self.moves if move not in without), *added])

    def gains(self, starts: np.ndarray, ends: np.ndarray, correlation: float) -> np.ndarray:
        """By how much each of these moves, if added, would lower the sum of squares."""
        columns = np.column_stack([self._design, self.series])
        white = np.vstack([math.sqrt(1 - correlation**2) * columns[:1], columns[1:] - correlation * columns[:-1]])
        basis = np.linalg.qr(white[:, :-1])[0]
        vectors = np.column_stack([basis, white[:, -1] - basis @ (basis.T @ white[:, -1])])
        # A whitened step is 1, and then `kept` for ever. A drift is a sum of steps. So running sums give all products.
        kept, lengths = 1 - correlation, (ends - starts).astype(float)
        sums = np.cumsum(vectors + kept * (vectors.sum(axis=0) - np.cumsum(vectors, axis=0)), axis=0)
        products = sums[ends] - sums[starts]
        rising = lengths * (1 + kept * (lengths - 1) + kept**2 * (lengths - 1) * (2 * lengths - 1) / 6)
        norms = rising + (kept * lengths) ** 2 * (len(white) - 1 - ends)
        new = norms - np.sum(products[:, :-1] ** 2, axis=1)
        return products[:, -1] ** 2 / np.where(new > 1e-8 * norms, new, np.inf)


def _simplified(fit: _Fit) -> _Fit:
    """Takes moves out, puts one in the place of several, or adds one, for as long as that lowers the cost."""
    while True:
        earlier = fit
        for group in _groups(earlier):
            if set(group) <= set(fit.moves):
                rest = fit.changed(without=group)
                best = min([rest, *_with_one_more(rest, fit, group)], key=lambda each: each.cost)
                fit = best if best.cost < fit.cost - 0.01 else fit
        if fit is earlier:
            return fit


def _groups(fit: _Fit) -> Iterator[Sequence[Move]]:
    """Those that might be one move or none: stairs that go one way, neighbours, and each alone."""
    rises = dict(zip(fit.moves, fit.sizes > 0, strict=True))
    yield from (stairs for _, each in groupby(fit.moves, rises.get) if len(stairs := list(each)) > 2)
    # A step the other way may cut a drift in two.
    yield from ([move for move in fit.moves if rises[move] == way] for way in dict.fromkeys(rises.values()))
    yield from (pair for pair in combinations(fit.moves, 2) if not (pair[0].is_step and pair[1].is_step))
    yield from pairwise(fit.moves)
    yield from ([move] for move in fit.moves)
    yield []


def _with_one_more(rest: _Fit, whole: _Fit, group: Sequence[Move]) -> list[_Fit]:
    """With the best step, and with the best drift, in the place of a `group` that `whole` has and `rest` lacks."""
    last = len(rest.series) - 1
    first, final = (group[0].start, max(move.end for move in group)) if group else (0, last)
    reach = max(final - first, _KNOTS // 2)
    low, high = max(first - reach, 0), min(final + reach, last)
    drifts = np.vstack([_spans(0, last), _spans(low, high)])
    for other in (move for move in rest.moves if not move.is_step):
        drifts = drifts[(drifts[:, 1] <= other.start) | (drifts[:, 0] >= other.end)]
    steps = np.arange(low, high)[:, None] + [0, 1]
    spans = np.vstack([steps, drifts])
    merits = rest.gains(spans[:, 0], spans[:, 1], whole.correlation) / whole.variance - rest.prices(*spans.T)
    kinds = [(steps, merits[: len(steps)]), (drifts, merits[len(steps) :])]
    return [rest.changed(added=[Move(*own[merit.argmax()].tolist())]) for own, merit in kinds if len(own)]


def _spans(low: int, high: int) -> np.ndarray:
    """The drifts between the knots of a grid."""
    knots = np.unique(np.linspace(low, high, _KNOTS + 1).round().astype(int))
    return knots[np.argwhere(knots - knots[:, None] >= _SHORTEST_DRIFT)]


def _doubts(fit: _Fit, move: Move) -> tuple[tuple[int, int], bool]:
    """Where else a step may lie, and whether the move's kind is clear."""
    rest = fit.changed(without=[move])
    rivals = [each for each in _with_one_more(rest, fit, [move]) if _steps_in(each) != _steps_in(fit)]
    is_clear = all(rival.cost > fit.cost + _CLEAR_KIND * fit.loudness[move.end] for rival in rivals)
    if not move.is_step:
        return (move.end, move.end), is_clear
    others = [0, *(each.end for each in rest.moves if each.is_step), len(fit.series)]
    ends = np.arange(max(at for at in others if at < move.end) + 1, min(at for at in others if at > move.end))
    gains = rest.gains(ends - 1, ends, fit.correlation) / (fit.variance * fit.loudness[move.end])
    plausible = ends[gains >= gains[move.end - ends[0]] - _PLAUSIBLE_PLACE]
    return (int(plausible[0]), int(plausible[-1])), is_clear


def _steps_in(fit: _Fit) -> int:
    return sum(move.is_step for move in fit.moves)
