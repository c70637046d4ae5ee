"""Where a step turns from dense-bound to embedding-bound, among variants that differ only in their lookups."""

import math
from dataclasses import dataclass
from itertools import combinations, pairwise

from recbench.analysis.differences import differences
from recbench.analysis.runsets import RunSet

_LEAST_LOADS, _LEAST_SPAN = 3, 4
_FLOPS_TOLERANCE, _NOISE_TOLERANCE = 0.02, 0.15


@dataclass(frozen=True)
class Load:
    name: str
    lookup_bytes: float
    bytes_per_mflop: float
    step_ms: float
    lookup_share: float
    """Of the step: what it takes beyond the lightest load's."""


@dataclass(frozen=True)
class SparseRatio:
    loads: list[Load]
    """Lightest first."""
    turn_bytes_per_mflop: float | None
    """From here on, the added lookups take over half the step. None if the heaviest load's do not."""
    noisy: bool
    """Whether a load was clearly faster than a lighter one, which only noise explains. There is then no turn."""


def sparse_ratio_of(groups: list[RunSet]) -> SparseRatio | None:
    ranked = [group for group in groups if group.ranked]
    found = [(_lookup_bytes(group), group.figure("flops") or 0, group.figure("step_ms") or 0) for group in ranked]
    if len(found) < _LEAST_LOADS or not all(map(all, found)):
        return None
    (least, dense, floor), most = min(found), max(found)[0]
    if most < _LEAST_SPAN * least or any(not math.isclose(each[1], dense, rel_tol=_FLOPS_TOLERANCE) for each in found):
        return None
    changed = (each for group in ranked[1:] for each in differences(ranked[0], group) if each.kind == "config")
    if not all(each.key.startswith("data.") for each in changed):
        return None
    loads = [
        Load(group.name, size, size / flops * 1e6, ms, 1 - floor / ms)
        for group, (size, flops, ms) in zip(ranked, found, strict=True)
    ]
    loads.sort(key=lambda load: load.lookup_bytes)
    noisy = any(heavy.step_ms < (1 - _NOISE_TOLERANCE) * light.step_ms for light, heavy in combinations(loads, 2))
    return SparseRatio(loads, None if noisy else _turn(loads, 2 * floor), noisy)


def _lookup_bytes(group: RunSet) -> float:
    columns = [column for column in group.ranked[0].steps if column.endswith("/bytes_looked_up")]
    return sum(group.figure(column) or 0 for column in columns)


def _turn(loads: list[Load], step_ms: float) -> float | None:
    """Where the line through the loads passes `step_ms` for good."""
    if loads[-1].step_ms <= step_ms:
        return None
    low, high = next(pair for pair in reversed(list(pairwise(loads))) if pair[0].step_ms <= step_ms)
    share = (step_ms - low.step_ms) / (high.step_ms - low.step_ms)
    return low.bytes_per_mflop + share * (high.bytes_per_mflop - low.bytes_per_mflop)
