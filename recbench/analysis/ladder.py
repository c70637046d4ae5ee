"""An experiment whose variants each extend the one before."""

from dataclasses import dataclass
from itertools import pairwise

from recbench.analysis.comparison import Comparison, Verdicts
from recbench.analysis.metrics import value_of
from recbench.analysis.runsets import RunSet
from recbench.records import Skip, StudyTag

_LEAST_RUNGS = 3


@dataclass(frozen=True)
class Rung:
    name: str
    state: str
    """`ran`, `skipped`, `out of memory` or `no figures`."""
    reason: str | None = None
    figures: dict[str, float] | None = None
    comparison: Comparison | None = None


def ladder_of(verdicts: Verdicts) -> list[Rung]:
    """Empty unless all the variants, skipped or not, form one chain on one workload."""
    groups = verdicts.groups
    names = [group.name for group in groups]
    chained = all(upper.tag(StudyTag.EXTENDS) == lower.name for lower, upper in pairwise(groups))
    in_line = all(not skip.position or skip.extends in names[skip.position - 1 :][:1] for skip in verdicts.skipped)
    compared = all(verdicts.comparison_of(group) for group in [each for each in groups if each.ranked][1:])
    if not (chained and in_line and compared) or len(groups) + len(verdicts.skipped) < _LEAST_RUNGS:
        return []
    placed = [(skip.position, _skipped(skip)) for skip in verdicts.skipped]
    placed += [(position, _rung(group, verdicts)) for position, group in enumerate(groups)]
    return [rung for _, rung in sorted(placed, key=lambda pair: pair[0])]


def _skipped(skip: Skip) -> Rung:
    return Rung(skip.name, "skipped", skip.reason)


def _rung(group: RunSet, verdicts: Verdicts) -> Rung:
    if not group.ranked:
        return Rung(group.name, "out of memory" if group.out_of_memory else "no figures")
    figures = {name: value for name in ("step_ms", "tflops", "mfu") if (value := group.figure(name)) is not None}
    for column in ("gpu_alloc_gib", "rss_gib"):
        if peaks := [peak for run in group.ranked if (peak := value_of(f"{column}.max", run)) is not None]:
            figures[column] = max(peaks)
    return Rung(group.name, "ran", figures=figures, comparison=verdicts.comparison_of(group))
