"""Whether a run was still warming up when its warm-up ended."""

import numpy as np

from recbench.tracking.run import Run

_LEAST_STEPS = 10
_LEAST_BIAS = 0.025
_MARGIN = 1.1


def unsettled_steps(run: Run) -> int:
    """How many timed steps at the start are slower than any like stretch of the second half, and bias the mean."""
    times = run.timed_steps["step_ms"].to_numpy()
    if len(times) < _LEAST_STEPS:
        return 0
    late = times[len(times) // 2 :]
    level, late_totals = late.mean(), np.r_[0, late.cumsum()]
    # The stretch ends where its excess over the level, less a margin, is largest.
    excess = (times[: len(times) // 2] - _MARGIN * level).cumsum()
    count = int(excess.argmax()) + 1
    slowest_late = (late_totals[count:] - late_totals[:-count]).max() / count
    start = times[:count]
    # A stall some way in is no warm-up: it has to begin slow, and stay so.
    stays_slow = min(start[0], np.median(start)) > _MARGIN * level
    biased = (start.mean() - level) * count > _LEAST_BIAS * times.sum()
    return count if stays_slow and biased and start.mean() > _MARGIN * slowest_late else 0
