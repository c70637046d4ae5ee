"""What some kinds of study show beyond their verdicts: a ladder, a rising load of lookups, a sweep, a ring's splits."""

import math
from dataclasses import dataclass
from itertools import combinations, pairwise
from typing import Any

from recbench import columns
from recbench.analysis.comparison import DIVERGED, Comparison, Verdicts
from recbench.analysis.differences import differences
from recbench.analysis.runsets import RunSet
from recbench.analysis.splits import TRANSFERS, Split, best_split
from recbench.records import StudyTag

RUNG_METRICS = ("step_ms", "tflops", "mfu", "gpu_alloc_gib.max", "rss_gib.max")
PASSES = ("forward", "backward", "both")

_LEAST_RUNGS = 3
_LEAST_LOADS, _LEAST_SPAN = 3, 4
_FLOPS_TOLERANCE, _NOISE_TOLERANCE = 0.02, 0.15


@dataclass(frozen=True)
class Rung:
    """A variant of a ladder, in which each extends the one before."""

    name: str
    state: str
    """`ran`, `skipped`, `out of memory`, `diverged` or `no figures`."""
    reason: str | None = None
    figures: dict[str, float] | None = None
    comparison: Comparison | None = None


def ladder_of(verdicts: Verdicts) -> list[Rung]:
    """Empty unless all the variants, skipped or not, form one chain on one workload.

    Several that all extend its last rung may follow. They are variations of that, and no rungs.
    """
    run_sets = verdicts.run_sets
    for at, top in enumerate(run_sets[:-2]):
        if at and all(each.tag(StudyTag.EXTENDS) == top.name for each in run_sets[at + 1 :]):
            run_sets = run_sets[: at + 1]
            break
    names = [run_set.name for run_set in run_sets]
    chained = all(upper.tag(StudyTag.EXTENDS) == lower.name for lower, upper in pairwise(run_sets))
    in_line = all(not skip.position or skip.extends in names[skip.position - 1 :][:1] for skip in verdicts.skipped)
    compared = all(verdicts.comparison_of(run_set) for run_set in [each for each in run_sets if each.usable][1:])
    if not (chained and in_line and compared) or len(run_sets) + len(verdicts.skipped) < _LEAST_RUNGS:
        return []
    placed = [(skip.position, Rung(skip.name, "skipped", skip.reason)) for skip in verdicts.skipped]
    placed += [(position, _rung(run_set, verdicts)) for position, run_set in enumerate(run_sets)]
    return [rung for _, rung in sorted(placed, key=lambda pair: pair[0])]


def _rung(run_set: RunSet, verdicts: Verdicts) -> Rung:
    if run_set.diverged:
        return Rung(run_set.name, DIVERGED)
    if not run_set.usable:
        return Rung(run_set.name, "out of memory" if run_set.out_of_memory else "no figures")
    figures = {name: value for name in RUNG_METRICS if (value := run_set.figure(name)) is not None}
    return Rung(run_set.name, "ran", figures=figures, comparison=verdicts.comparison_of(run_set))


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
    """Where a step turns from dense-bound to embedding-bound, among variants that differ only in their lookups."""

    loads: list[Load]
    """Lightest first."""
    turn_bytes_per_mflop: float | None
    """From here on, the added lookups take over half the step. None if the heaviest load's do not."""
    noisy: bool
    """Whether a load was clearly faster than a lighter one, which only noise explains. There is then no turn."""


def sparse_ratio_of(run_sets: list[RunSet]) -> SparseRatio | None:
    usable = [run_set for run_set in run_sets if run_set.usable and not run_set.tag(StudyTag.AGAINST)]
    found = [
        (_lookup_bytes(run_set), run_set.figure("flops") or 0, run_set.figure("step_ms") or 0) for run_set in usable
    ]
    if len(found) < _LEAST_LOADS or not all(map(all, found)):
        return None
    (least, dense, floor), most = min(found), max(found)[0]
    if most < _LEAST_SPAN * least or any(not math.isclose(each[1], dense, rel_tol=_FLOPS_TOLERANCE) for each in found):
        return None
    changed = (each for run_set in usable[1:] for each in differences(usable[0], run_set) if each.kind == "config")
    if not all(each.key.startswith("data.") for each in changed):
        return None
    loads = [
        Load(run_set.name, size, size / flops * 1e6, ms, 1 - floor / ms)
        for run_set, (size, flops, ms) in zip(usable, found, strict=True)
    ]
    loads.sort(key=lambda load: load.lookup_bytes)
    noisy = any(heavy.step_ms < (1 - _NOISE_TOLERANCE) * light.step_ms for light, heavy in combinations(loads, 2))
    return SparseRatio(loads, None if noisy else _turn(loads, 2 * floor), noisy)


def _lookup_bytes(run_set: RunSet) -> float:
    return sum(run_set.figure(f"{table}/bytes_looked_up") or 0 for table in prefixes_in(run_set, "table"))


def _turn(loads: list[Load], step_ms: float) -> float | None:
    """Where the line through the loads passes `step_ms` for good."""
    if loads[-1].step_ms <= step_ms:
        return None
    low, high = next(pair for pair in reversed(list(pairwise(loads))) if pair[0].step_ms <= step_ms)
    share = (step_ms - low.step_ms) / (high.step_ms - low.step_ms)
    return low.bytes_per_mflop + share * (high.bytes_per_mflop - low.bytes_per_mflop)


@dataclass(frozen=True)
class Point:
    """One shape of a sweep. Times and rates are by pass, and are empty where a `problem` says why.

    The fields are keys of `compare --json`, where `yardstick` is the same operation with torch's SDPA attention.
    """

    name: str
    shape: dict[str, Any]
    ms: dict[str, float]
    tflops: dict[str, float]
    problem: str | None
    yardstick_ms: dict[str, float]
    time_over_yardstick: dict[str, float]
    yardstick_problem: str | None
    activation_gib: float | None


@dataclass(frozen=True)
class Sweep:
    yardstick: str
    points: dict[str, Point]
    grids: dict[str, list[str]]
    """Their points' names."""


def sweep_of(run_set: RunSet) -> Sweep | None:
    if not (described := run_set.usable and run_set.usable[0].json("benchmark").get("sweep")):
        return None
    points = {name: _point(run_set, name, shape) for name, shape in described["shapes"].items()}
    return Sweep(described["yardstick"], points, described["grids"])


def _point(run_set: RunSet, name: str, shape: dict[str, Any]) -> Point:
    forward, both = shape.pop("flops")
    flops = {"forward": forward, "backward": both - forward, "both": both}
    ours, problem = _times(run_set, f"{name}/")
    theirs, their_problem = _times(run_set, f"{name}/yardstick_")
    tflops = {each: flops[each] / ms / 1e9 for each, ms in ours.items()}
    ratios = {each: ours[each] / theirs[each] for each in ours if each in theirs}
    kept = None if problem else run_set.figure(f"{name}/activation_gib")
    return Point(name, shape, ours, tflops, problem, theirs, ratios, their_problem, kept)


def _times(run_set: RunSet, prefix: str) -> tuple[dict[str, float], str | None]:
    for problem in ("out_of_memory", "refused"):
        if run_set.figure(prefix + problem):
            return {}, problem.replace("_", " ")
    return {each: ms for each in PASSES if (ms := run_set.figure(f"{prefix}{each}_ms"))}, None


def ring_profile(run_set: RunSet) -> dict[Split, dict[str, float]]:
    """Each split's figures, by column. Empty unless the runs are of the ring attention benchmark."""
    profile = {}
    for point in prefixes_in(run_set, "split"):
        a, b = map(int, point.split("x"))
        figures = {name: run_set.figure(f"{point}/{name}") for name in columns.FAMILIES["split"][1]}
        if figures["fwd_comp_ms"] is not None:
            profile[a, b] = {name: value for name, value in figures.items() if value is not None}
    return profile


def best_splits(run_set: RunSet) -> dict[str, Split]:
    """By pass."""
    profile = ring_profile(run_set)
    return {direction: best for direction in TRANSFERS if (best := best_split(direction, profile))}


def prefixes_in(run_set: RunSet, family: str) -> list[str]:
    """The tables, sizes, splits or shapes that the runs have columns for."""
    return columns.prefixes(family, list(run_set.usable[0].steps)) if run_set.usable else []
