"""What each variant's throughput costs in memory, and which variants no other beats in both."""

import math
from dataclasses import dataclass
from statistics import fmean

from recbench.analysis.comparison import Verdicts
from recbench.analysis.differences import counts_only_some_steps, workload_difference
from recbench.analysis.metrics import PER_SAMPLE, STEP
from recbench.analysis.runsets import RunSet
from recbench.columns import column, heading, split_statistic

_PEAKS = ("gpu_alloc_gib.max", "rss_gib.max")
_MOST_NAMED, _LONGEST_NAME = 10, 20


@dataclass(frozen=True)
class Point:
    run_set: RunSet
    memory: float
    rates: list[float]
    """One for each repeat."""
    state: str
    """Its standing, if the best was asked for."""

    @property
    def rate(self) -> float:
        return fmean(self.rates)

    @property
    def label(self) -> str:
        return self.run_set.name + (f" ({self.state})" if self.state in ("best", "tied") else "")


@dataclass(frozen=True)
class Tradeoff:
    rate_label: str
    memory_label: str
    points: list[Point]
    """The best and its ties first."""
    limit: float | None
    one_workload: bool

    @property
    def is_numbered(self) -> bool:
        """Whether the points are too many, or their names too long, for a chart to name them."""
        return len(self.points) > _MOST_NAMED or any(len(point.run_set.name) > _LONGEST_NAME for point in self.points)

    @property
    def frontier(self) -> list[Point]:
        """Least memory first. Empty if the variants' workloads differ, as their rates then do not compare."""
        found: list[Point] = []
        for point in sorted(self.points, key=lambda point: (point.memory, -point.rate)) if self.one_workload else ():
            if not found or point.rate > found[-1].rate:
                found.append(point)
        return found

    @property
    def note(self) -> str:
        states = {point.state for point in self.points}
        sentences = {
            "Up and to the left is better. A point's vertical line spans its repeats.": True,
            "The grey line joins the variants that no other beats in both.": len(self.frontier) > 1,
            "The variants' workloads differ, so a higher point need not be a faster model.": not self.one_workload,
            "The star is the best.": "best" in states,
            "A diamond cannot be told from it.": "tied" in states,
            "A hollow point cannot be chosen.": bool(states & {"outside", "unranked"}),
            f"The limit is {self.limit or 0:,g} GiB.": self.limit is not None,
        }
        return " ".join(sentence for sentence, applies in sentences.items() if applies)


def tradeoff_of(verdicts: Verdicts) -> Tradeoff | None:
    """None unless two variants have both. The memory is that which is limited, else the GPU's, else the host's."""
    usable = [run_set for run_set in verdicts.run_sets if run_set.usable]
    counted = [each for each in usable if each.values(PER_SAMPLE) and not counts_only_some_steps(each)]
    # A benchmark's step without samples is a pass over all its shapes or sizes, whose rate means nothing.
    run_sets = counted or [each for each in usable if not each.usable[0].json("benchmark")]
    limits = {
        limit.metric.name: limit.bound
        for limit in (verdicts.best.limits if verdicts.best else ())
        if limit.at_most and column(split_statistic(limit.metric.name)[0]).unit == "GiB"
    }
    memory = next((name for name in (*limits, *_PEAKS) if any(each.figure(name) for each in run_sets)), _PEAKS[0])
    states = {each.run_set: each.state for each in verdicts.best.standings} if verdicts.best else {}
    points = []
    for run_set in sorted(run_sets, key=list(states).index) if states else run_sets:
        times = run_set.values(PER_SAMPLE if counted else STEP).values()
        rates = [float(f"{1000 / ms:.5g}") for ms in times if 0 < ms < math.inf]  # To the digits of `samples_per_s`.
        if rates and (gib := run_set.figure(memory)):
            points.append(Point(run_set, gib, rates, states.get(run_set, "")))
    if len(points) < 2:
        return None
    one_workload = not any(workload_difference(points[0].run_set, other.run_set) for other in points[1:])
    rate_label = heading("samples_per_s") if counted else "Steps/s"
    return Tradeoff(rate_label, heading(memory), points, limits.get(memory), one_workload)
