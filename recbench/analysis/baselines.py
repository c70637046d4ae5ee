"""Which of an experiment's variants is set against which."""

from recbench.analysis.differences import workload_difference
from recbench.analysis.groups import Group
from recbench.records import StudyTag

Pair = tuple[Group, Group]
"""A baseline and its candidate."""


def pair_with_baselines(groups: list[Group]) -> list[Pair]:
    """Each variant with the nearest that it extends, else with the first, among those that have its workload."""
    pairs = []
    for position, group in enumerate(groups):
        extended = _extended(group, groups)
        # A variant that extends this one cannot also be its baseline.
        earlier = [other for other in groups[:position] if other.tag(StudyTag.EXTENDS) != group.name]
        # One that failed would match any workload, and leave this one without a verdict.
        choices = [other for other in extended + earlier if other.ranked or not group.ranked]
        if baseline := next((other for other in choices if not workload_difference(other, group)), None):
            pairs.append((baseline, group))
        elif extended:
            difference = workload_difference(extended[0], group) or "that has no ranked run"
            group.remarks.append(f"{group.name} is not set against {extended[0].name}: {difference}.")
    return pairs


def _extended(group: Group, groups: list[Group]) -> list[Group]:
    """The nearest with figures among the variants that it extends, else the nearest, else none."""
    by_name, lineage = {other.name: other for other in groups}, [group]
    while (parent := by_name.get(lineage[-1].tag(StudyTag.EXTENDS) or "")) and parent not in lineage:
        if parent.ranked:
            return [parent]
        lineage.append(parent)
    return lineage[1:2]
