"""Deals samples out to ranks, the same number to each, so that the ranks' total costs are as equal as can be."""

import heapq

import numpy as np


def partition(costs: np.ndarray, bins: int) -> np.ndarray:
    """Each cost's bin, by Karmarkar and Karp's largest differencing. The bins' counts differ by at most one."""
    count = len(costs)
    # Padding is free, and sorts last: it is all in one partial partition, so no bin gets two.
    padded = np.concatenate([costs.astype(np.float64), np.zeros(-count % bins)])
    order = np.argsort(-padded, kind="stable")

    # A partial partition is each bin's total, heaviest first, and its members: [bins] and [bins, members].
    partials = [_entry(number, padded[group], group[:, None]) for number, group in enumerate(order.reshape(-1, bins))]
    heapq.heapify(partials)
    while len(partials) > 1:
        _, number, totals, members = heapq.heappop(partials)
        _, _, other_totals, other_members = heapq.heappop(partials)
        totals, members = totals + other_totals[::-1], np.hstack([members, other_members[::-1]])
        heaviest_first = np.argsort(-totals, kind="stable")
        heapq.heappush(partials, _entry(number, totals[heaviest_first], members[heaviest_first]))

    chosen = np.zeros(len(padded), np.int64)
    for *_, members in partials:
        chosen[members] = np.arange(bins)[:, None]
    return chosen[:count]


def assign_ranks(costs: np.ndarray, ranks: int, group_size: int) -> np.ndarray:
    """Neighbouring ranks that share their samples' work are balanced as one, and then among themselves."""
    chosen = partition(costs, ranks // group_size) * group_size
    if group_size > 1:
        for members in [np.flatnonzero(chosen == first) for first in range(0, ranks, group_size)]:
            chosen[members] += partition(costs[members], group_size)
    return chosen


def imbalance(costs: np.ndarray, ranks_of: np.ndarray, ranks: int, group_size: int) -> float:
    """The heaviest group's load over the mean."""
    loads = np.bincount(ranks_of // group_size, costs, minlength=ranks // group_size)
    return float(loads.max() / loads.mean()) if loads.any() else 1.0


def _entry(number: int, totals: np.ndarray, members: np.ndarray) -> tuple[float, int, np.ndarray, np.ndarray]:
    """For a heap that gives the widest spread first. The number breaks ties alike on every rank."""
    return float(totals[-1] - totals[0]), number, totals, members
