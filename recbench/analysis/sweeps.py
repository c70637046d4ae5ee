"""The results of the benchmarks that time an operation over shapes, beside a yardstick."""

from dataclasses import dataclass
from typing import Any

from recbench.analysis.runsets import RunSet

PASSES = ("forward", "backward", "both")
AXES = ("batch", "length", "heads", "head_dim")


@dataclass(frozen=True)
class Point:
    """Times and rates are by pass. They are empty where a `problem` says why."""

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


def sweep_of(group: RunSet) -> Sweep | None:
    if not (described := group.ranked and group.ranked[0].json("benchmark").get("sweep")):
        return None
    points = {name: _point(group, name, shape) for name, shape in described["shapes"].items()}
    return Sweep(described["yardstick"], points, described["grids"])


def _point(group: RunSet, name: str, shape: dict[str, Any]) -> Point:
    forward, both = shape.pop("flops")
    flops = {"forward": forward, "backward": both - forward, "both": both}
    ours, problem = _times(group, f"{name}/")
    theirs, their_problem = _times(group, f"{name}/yardstick_")
    tflops = {each: flops[each] / ms / 1e9 for each, ms in ours.items()}
    ratios = {each: ours[each] / theirs[each] for each in ours if each in theirs}
    kept = None if problem else group.figure(f"{name}/activation_gib")
    return Point(name, shape, ours, tflops, problem, theirs, ratios, their_problem, kept)


def _times(group: RunSet, prefix: str) -> tuple[dict[str, float], str | None]:
    for problem in ("out_of_memory", "refused"):
        if group.figure(prefix + problem):
            return {}, problem.replace("_", " ")
    return {each: ms for each in PASSES if (ms := group.figure(f"{prefix}{each}_ms"))}, None
