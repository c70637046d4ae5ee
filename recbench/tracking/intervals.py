"""Sets of moments on a timeline, as arrays of [start, end] rows."""

import numpy as np


def union(intervals: np.ndarray) -> np.ndarray:
    """The same moments, sorted and without overlaps."""
    if not len(intervals):
        return np.empty((0, 2))
    starts, ends = intervals[np.argsort(intervals[:, 0])].T
    reached = np.maximum.accumulate(ends)
    breaks = starts[1:] > reached[:-1]
    return np.column_stack([starts[np.r_[True, breaks]], reached[np.r_[breaks, True]]])


def gaps(intervals: np.ndarray) -> np.ndarray:
    """All other moments."""
    return np.r_[-np.inf, union(intervals).ravel(), np.inf].reshape(-1, 2)


def intersection(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return gaps(np.concatenate([gaps(first), gaps(second)]))[1:-1]


def length(intervals: np.ndarray) -> float:
    return float(np.diff(union(intervals)).sum())


def covered(intervals: np.ndarray, cover: np.ndarray) -> np.ndarray:
    """For each interval, how much of it lies within `cover`."""
    cover = union(cover)
    if not len(cover):
        return np.zeros(len(intervals))
    so_far = np.cumsum(np.column_stack([np.zeros(len(cover)), cover[:, 1] - cover[:, 0]]))
    before = np.interp(intervals, cover.ravel(), so_far)
    return before[:, 1] - before[:, 0]


def enclosing(nested: np.ndarray) -> np.ndarray:
    """For each of some nested intervals, by start and the longer first, the index of the one around it, or -1."""
    around, ends, stack = np.full(len(nested), -1), nested[:, 1].tolist(), list[int]()
    for at, start in enumerate(nested[:, 0].tolist()):
        while stack and ends[stack[-1]] <= start:
            stack.pop()
        if stack:
            around[at] = stack[-1]
        stack.append(at)
    return around
