"""The table and the heat maps of a sweep over shapes."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from recbench.analysis.output.tables import ABSENT, Cell, Section, Table, number
from recbench.analysis.runsets import RunSet
from recbench.analysis.sweeps import AXES, PASSES, Point, Sweep, sweep_of

_AXIS_HEADERS = {"batch": "Batch", "length": "Length", "heads": "Heads", "head_dim": "Head dim"}
_RATIO_OF_FULL_COLOUR = 1.5


class Tile(NamedTuple):
    text: str
    tone: str = "absent"
    """Or `rate`, `ahead` or `behind`."""
    strength: float = 0


class HeatMap(NamedTuple):
    title: str
    corner: str
    columns: list[str]
    rows: dict[str, list[Tile]]


def sections(groups: list[RunSet]) -> Iterator[Section]:
    for group in groups:
        if sweep := sweep_of(group):
            note = (
                f"Milliseconds and TFLOPS in bf16, by NVIDIA's formula. The yardstick has {sweep.yardstick} for its "
                "attention, which is causal softmax, and takes no jagged batch. Under 1×, ours is the faster."
            )
            yield Section(f"{group.name}, by shape", _table(sweep), note, "sweep", group)


def heat_maps(groups: list[RunSet]) -> dict[RunSet, dict[str, list[HeatMap]]]:
    """Each variant's by the caption of their grid. All share one scale."""
    sweeps = {group: sweep for group in groups if (sweep := sweep_of(group))}
    points = [point for sweep in sweeps.values() for point in sweep.points.values()]
    fastest = max((rate for point in points for rate in point.tflops.values()), default=1)
    return {group: dict(_draw(sweep, title, fastest) for title in sweep.grids) for group, sweep in sweeps.items()}


def _table(sweep: Sweep) -> Table:
    with_memory = any(point.activation_gib is not None for point in sweep.points.values())
    rows = []
    for point in sweep.points.values():
        cells = [Cell(_value(point, axis)) for axis in AXES]
        cells += [Cell(number(figures.get(each))) for figures in (point.ms, point.tflops) for each in PASSES]
        if point.problem:
            cells[len(AXES)] = Cell(point.problem, "bad")
        cells.append(Cell(point.yardstick_problem or number(point.yardstick_ms.get("both"))))
        cells += [Cell(_times(point.time_over_yardstick.get(each))) for each in PASSES]
        rows.append(cells + [Cell(number(point.activation_gib and 1024 * point.activation_gib))] * with_memory)
    headers = [*_AXIS_HEADERS.values(), "ms fwd", "bwd", "both", "TFLOPS fwd", "bwd", "both"]
    headers += [f"{sweep.yardstick} ms", "Over it fwd", "bwd", "both", *["Kept MiB"] * with_memory]
    return Table(headers, rows, frozenset(range(len(headers))))


def _draw(sweep: Sweep, title: str, fastest: float) -> tuple[str, list[HeatMap]]:
    """The length goes across if it varies. The axes left over go down together."""
    points = [sweep.points[name] for name in sweep.grids[title]]
    varying = [axis for axis in AXES if len({point.shape[axis] for point in points}) > 1]
    across = "length" if "length" in varying or not varying else varying[0]
    down = [axis for axis in varying if axis != across]
    lines: dict[str, list[Point]] = {}
    for point in points:
        lines.setdefault(", ".join(_value(point, axis) for axis in down), []).append(point)
    columns = list(dict.fromkeys(_value(point, across) for point in points))
    corner = " \\ ".join(filter(None, [", ".join(_AXIS_HEADERS[axis] for axis in down), _AXIS_HEADERS[across]]))

    kinds = {"TFLOPS": lambda point, each: _rate(point, each, fastest)}
    if any(point.yardstick_ms or point.yardstick_problem for point in points):
        kinds[f"Time over {sweep.yardstick}'s"] = _ratio
    maps = [
        HeatMap(f"{kind}, {each}", corner, columns, {row: [tile(at, each) for at in lines[row]] for row in lines})
        for kind, tile in kinds.items()
        for each in PASSES
    ]
    fixed = [f"{_AXIS_HEADERS[axis].lower()} {_value(points[0], axis)}" for axis in AXES if axis not in varying]
    return ", ".join([title, *fixed]).replace(f"{title}, ", f"{title}: ", 1), maps


def _rate(point: Point, each: str, fastest: float) -> Tile:
    if (rate := point.tflops.get(each)) is None:
        return Tile(point.problem or ABSENT)
    return Tile(f"{rate:,.0f}" if rate >= 100 else f"{rate:.2g}" if rate < 1 else f"{rate:.3g}", "rate", rate / fastest)


def _ratio(point: Point, each: str) -> Tile:
    if (ratio := point.time_over_yardstick.get(each)) is None:
        return Tile(point.problem or point.yardstick_problem or ABSENT)
    return Tile(_times(ratio), "behind" if ratio > 1 else "ahead", min(abs(math.log(ratio, _RATIO_OF_FULL_COLOUR)), 1))


def _times(ratio: float | None) -> str:
    return ABSENT if ratio is None else f"{ratio:.2f}×"


def _value(point: Point, axis: str) -> str:
    zipf = point.shape["zipf"] if axis == "length" else None
    return f"Zipf {zipf:g} to {point.shape[axis]:,}" if zipf else f"{point.shape[axis]:,}"
