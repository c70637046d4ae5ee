"""From one value for each run to an interval and a verdict.

Steps are never the sample. They share their process's luck, so tests on them tell identical programs apart.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import ndtri, stdtrit  # scipy.stats has the same, and takes a second to import.

CONFIDENCE = 0.95
MOST_REPEATS = 200
_POWER = 0.8
_WIDEST_SPAN = 10
_GROWTH = 1.6

Side = Literal["above", "below", "within"]


@dataclass(frozen=True)
class Estimate:
    """The candidate's mean less the baseline's or, for a ratio, that of their logarithms."""

    is_ratio: bool
    centre: float
    error: float | None
    """The standard error. None with one run on a side."""
    repeats: int
    paired: bool
    confidence: float
    observed: float | None = None
    """The change between the plain means that are shown. The interval is stretched to hold it, if need be."""

    @property
    def change(self) -> float:
        return self._unscale(self.centre) if self.observed is None else self.observed

    @property
    def interval(self) -> tuple[float, float] | None:
        if self.error is None:
            return None
        half = self._quantile(self.repeats) * self.error
        return min(self._unscale(self.centre - half), self.change), max(self._unscale(self.centre + half), self.change)

    @property
    def is_vague(self) -> bool:
        """Whether there is no interval, or its ends are so far apart that they tell nothing of the change's size."""
        return self.interval is None or (self.is_ratio and self.interval[1] > _WIDEST_SPAN * self.interval[0])

    def side(self, threshold: float) -> Side | None:
        """Where the whole interval lies, against the changes that are too small to count."""
        if self.interval is None:
            return None
        (low, high), (least, most) = self.interval, self._band(threshold)
        if low > most:
            return "above"
        if high < least:
            return "below"
        return "within" if least <= low and high <= most else None

    def repeats_to_decide(self, threshold: float) -> int | None:
        """On each side, for four chances in five, if the change and the noise stay as they are.

        None if the noise is unknown, or if the change is so near the threshold that it would take over MOST_REPEATS.
        """
        if self.error is None:
            return None
        room = min(abs(self.centre - (math.log(edge) if self.is_ratio else edge)) for edge in self._band(threshold))
        noise = self.error * math.sqrt(self.repeats)
        for repeats in range(self.repeats + 1, MOST_REPEATS + 1):
            if (self._quantile(repeats) + ndtri(_POWER)) * noise / math.sqrt(repeats) < room:
                return repeats
        return None

    def _quantile(self, repeats: int) -> float:
        return float(stdtrit(repeats - 1, (1 + self.confidence) / 2))

    def _band(self, threshold: float) -> tuple[float, float]:
        return (1 - threshold, 1 + threshold) if self.is_ratio else (-threshold, threshold)

    def _unscale(self, value: float) -> float:
        return math.exp(min(value, 700)) if self.is_ratio else value


def looks(first: int, most: int) -> list[int]:
    """The counts of repeats at which a study that goes on until it is decided may stop.

    Each look is one more chance of a false alarm, and counts as one more of `estimate`'s comparisons. The intervals
    then hold at all of them together, whichever the study stops at. Few looks keep them narrow, so the counts grow.
    """
    counts = [first]
    while counts[-1] < most:
        following = math.ceil(_GROWTH * counts[-1])
        counts.append(following if following * math.sqrt(_GROWTH) <= most else most)
    return counts


def estimate(
    baseline: Sequence[float], candidate: Sequence[float], paired: bool, is_ratio: bool = True, comparisons: int = 1
) -> Estimate:
    """A t interval: of the pairs' differences, or else Welch's.

    Both take the degrees of freedom of the smaller side. Welch's own are more, which leaves too little margin on a
    drifting machine. The interval is widened, by Bonferroni's rule, so that those of all `comparisons` hold together.
    """
    before, after = (np.log(side) if is_ratio else np.asarray(side, float) for side in (baseline, candidate))
    repeats, error = min(len(before), len(after)), None
    if repeats > 1:
        samples = [after - before] if paired else [before, after]
        error = math.sqrt(sum(sample.var(ddof=1) / len(sample) for sample in samples))
    confidence = 1 - (1 - CONFIDENCE) / comparisons
    return Estimate(is_ratio, float(after.mean() - before.mean()), error, repeats, paired, confidence)
