"""What is measured of lengths and of ids, whether they are a log's or generated."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

TOP_PERCENTS = (0.1, 1, 10, 50)

_CHUNK = 2**17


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
        shares = {percent: covered[top_count(len(covered), percent) - 1] / covered[-1] for percent in TOP_PERCENTS}
        return cls(int(covered[-1]), len(covered), shares)

    def scaled(self, factor: float) -> Self:
        return replace(self, events=max(1, round(self.events * factor)), distinct=max(1, round(self.distinct * factor)))

    def figures(self) -> dict[str, float]:
        shares = {f"top_{percent}_percent_share": float(share) for percent, share in self.top_shares.items()}
        return {"distinct": round(self.distinct), **shares}


def top_count(distinct: float, percent: float) -> int:
    return max(1, math.ceil(round(distinct) * percent / 100))


def length_figures(lengths: np.ndarray) -> dict[str, float]:
    percentiles = {f"p{percent}": float(np.percentile(lengths, percent)) for percent in (10, 50, 90, 99)}
    return {"min": int(lengths.min()), **percentiles, "max": int(lengths.max()), "mean": float(lengths.mean())}


def chunks(rows: np.ndarray) -> Iterable[np.ndarray]:
    """So that a log which is mapped from disk is never copied whole."""
    return (rows[start : start + _CHUNK] for start in range(0, len(rows), _CHUNK))


def count_ids(ids: np.ndarray, id_counts: Sequence[int]) -> list[np.ndarray]:
    """The events of each id, for each column of `ids`."""
    counts = [np.zeros(count, np.int64) for count in id_counts]
    for chunk in chunks(ids):
        for counted, column in zip(counts, chunk.T, strict=True):
            np.add.at(counted, column.astype(np.intp), 1)
    return counts
