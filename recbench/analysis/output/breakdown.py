"""The breakdown as sentences, tables and JSON, alone or beside a baseline's."""

import math
from collections import Counter
from typing import Any, NamedTuple

from recbench.analysis.attribution import GRAPH
from recbench.analysis.breakdown import GRAPHS_MEMORY, Breakdown, Line, Profile
from recbench.analysis.explanation import Explanation
from recbench.analysis.output.tables import ABSENT, Cell, Table
from recbench.counts import FP8
from recbench.tracking import operators
from recbench.tracking.ceilings import BUS, MEMORY, ON_RANDOM

BY_PHASE = "By phase"
NEEDS_PROFILE = "For modules, tables and kernels, run with --profile, or set profile_steps."

_LINES_SHOWN, _KINDS_SHOWN = 12, 6
_LEAST_SHARE_TO_FUSE, _LEAST_SHARE_HIDDEN = 0.1, 0.02
_LOWER_BY_POWER = 0.95
_BOUNDS = {"compute": "compute", "memory": "memory", "bus": "the bus", "host": "the host", None: ABSENT}
_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", FP8: "FP8"}


class Part(NamedTuple):
    title: str
    table: Table
    notes: list[str]


def host_bound(explanation: Explanation) -> str | None:
    """What has to be said before all else, as no faster kernel will shorten such a step."""
    breakdown = explanation.breakdown
    if not (profile := breakdown.profile) or not profile.is_host_bound:
        return None
    idle_ms, data_ms = (profile.idle_share or 0) * profile.step_ms, breakdown.phases.get("data", 0)
    data = f" The wait for data is {min(data_ms, idle_ms):,.2f} ms of that." if data_ms > idle_ms / 10 else ""
    return (
        f"The host bounds this step. It makes {profile.launches:,.0f} launches, and the GPU is idle for "
        f"{profile.idle_share:.0%} of it, or {idle_ms:,.2f} ms.{data}"
    )


def parts(explanation: Explanation) -> list[Part]:
    """Those that the runs have the figures for."""
    own, before = explanation.breakdown, explanation.baseline_breakdown
    found = []
    if before and explanation.comparison:
        names = explanation.comparison.baseline.name, explanation.run_set.name
        found.append(Part(BY_PHASE, _side_by_side("Phase", names, "ms", before.phases, own.phases), []))
        found += _lines_side_by_side(before, own, names)
        memory = _side_by_side("Part", names, "GiB", before.memory, own.memory)
        if before.memory.keys() != own.memory.keys():
            memory = _shares("Part", "GiB", own.memory)
    else:
        found.append(Part(BY_PHASE, _shares("Phase", "ms a step", own.phases), []))
        memory = _shares("Part", "GiB", own.memory)
    if own.profile:
        found.append(_lines(own.profile, explanation.run_set.name if before else None))
    elif own.phases:
        found[0].notes.append(NEEDS_PROFILE)
    if len(own.memory) > 1:
        found.append(_memory(own, memory))
    return [part for part in found if part.table.rows]


def as_json(explanation: Explanation) -> dict[str, Any]:
    result = _json(explanation.breakdown)
    if explanation.baseline_breakdown:
        result["baseline"] = _json(explanation.baseline_breakdown)
    return result


def _lines(profile: Profile, name: str | None) -> Part:
    shown, rest = profile.lines[:_LINES_SHOWN], profile.lines[_LINES_SHOWN:]
    rows = []
    for line in shown:
        figures = _ms(line.ms), f"{line.ms / profile.step_ms:.0%}", _scaled(line.flops, 1e9)
        moved = _scaled(line.bus_bytes if line.bound == "bus" else line.bytes, 1e6)
        cells = line.name, *figures, moved, _ms(_floor_ms(line)), _ms(line.gain_ms), _BOUNDS[line.bound]
        rows.append(list(map(Cell, cells)))
    if rest:
        ms, gain_ms = sum(line.ms for line in rest), sum(line.gain_ms for line in rest)
        sums = f"{len(rest)} more lines", _ms(ms), f"{ms / profile.step_ms:.0%}", *[ABSENT] * 3, _ms(gain_ms), ABSENT
        rows.append([Cell(cell, "unsure") for cell in sums])
    headers = ["Line", "ms", "Share", "GFLOP", "MB", "Floor", "Gain", "Bound by"]
    whose = "".join([f" of {name}" if name else "", "" if profile.rank is None else f" on rank {profile.rank}"])
    title = f"A traced step{whose}, of {_ms(profile.step_ms)} ms, by the time that could be gained"
    return Part(title, Table(headers, rows, frozenset(range(1, 7))), _notes(profile))


def _notes(profile: Profile) -> list[str]:
    by_kind, to_fuse = Counter[str](), Counter[str]()
    for line in (line for line in profile.lines if line.kind):
        by_kind[line.kind or ""] += line.ms  # type: ignore[assignment]
        if line.kind in (operators.ELEMENTWISE, operators.COPY) and line.place != GRAPH:
            to_fuse[line.place] += line.ms  # type: ignore[assignment]
    kinds = ", ".join(f"{kind} {_ms(ms)}" for kind, ms in by_kind.most_common(_KINDS_SHOWN))
    notes = [f"The largest kinds, in ms: {kinds}."]
    if profile.is_distorted:
        notes.insert(0, _distortion(profile))
    if profile.has_modules and to_fuse.total() >= _LEAST_SHARE_TO_FUSE * profile.step_ms:
        ((place, ms),) = to_fuse.most_common(1)
        notes.append(
            f"Elementwise work, casts and copies take {_ms(to_fuse.total())} ms, {_ms(ms)} of it in {place}. "
            "Fusing them moves fewer bytes, and so can gain more than their floors allow."
        )
    hidden = {line.name: line.ms - line.unhidden_ms for line in profile.lines}
    if (hidden_ms := sum(hidden.values())) >= _LEAST_SHARE_HIDDEN * profile.step_ms:
        most = max(hidden, key=hidden.__getitem__)
        notes.append(f"{_ms(hidden_ms)} ms run beside other work, and are no gain. The most is in {most}.")
    if any(line.place == GRAPH for line in profile.lines):
        notes.append("A graph's kernels have no module and no floor. To get those, profile a run without graphs.")
    if beaten := [line.name for line in profile.lines if line.beats_ceiling]:
        notes.append(f"These ran faster than the ceilings allow, so they have no floor: {'; '.join(beaten[:3])}.")
    if not profile.has_modules:
        return [*notes, "The trace has no modules and no shapes. Profile the run again to get them."]
    return [*notes, _ceilings(profile)]


def _distortion(profile: Profile) -> str:
    return (
        f"Warning: an untraced step takes only {_ms(profile.untraced_ms)} ms. The profiler or other work has slowed "
        "the traced ones, so these times and gains are too large, and their order may be wrong."
    )


def _ceilings(profile: Profile) -> str:
    ceilings, by_source = profile.ceilings, dict[bool, list[str]]()
    for name in (name for name in (*sorted(profile.dtypes), MEMORY, BUS) if name in ceilings.rates):
        by_source.setdefault(name in ceilings.measured, []).append(_rate(name, ceilings.rates[name]))
    sources = {True: "measured on the device", False: "from the data sheet"}
    known = [f"{sources[measured]}: {', '.join(rates)}" for measured, rates in by_source.items()]
    sentences = [f"The ceilings are {'; and '.join(known)}." if known else "The device's ceilings are not known."]
    if lower := [
        _rate(dtype, rate)
        for dtype in sorted(profile.dtypes & ceilings.rates.keys())
        if (rate := ceilings.rates.get(dtype + ON_RANDOM, math.inf)) < _LOWER_BY_POWER * ceilings.rates[dtype]
    ]:
        sentences.append(f"On random inputs, which draw more power, it sustains {' and '.join(lower)}.")
    return " ".join(sentences)


def _rate(name: str, rate: float) -> str:
    if name in (MEMORY, BUS):
        return f"{rate / 1e9:,.0f} GB/s {'in memory' if name == MEMORY else 'over the bus'}"
    return f"{rate / 1e12:{',.0f' if rate >= 1e14 else '.3g'}} TFLOPS in {_DTYPES.get(name, name)}"


def _lines_side_by_side(before: Breakdown, own: Breakdown, names: tuple[str, str]) -> list[Part]:
    if not (before.profile and own.profile) or before.profile.has_modules != own.profile.has_modules:
        return []
    old, new = ({line.name: line.unhidden_ms for line in each.lines} for each in (before, own))
    changed = sorted(old | new, key=lambda name: -abs(new.get(name, 0) - old.get(name, 0)))
    shown, rest = changed[:_LINES_SHOWN], changed[_LINES_SHOWN:]
    sides = [{name: side[name] for name in shown if name in side} for side in (old, new)]
    if rest:
        shown.append(others := f"{len(rest)} more lines")
        for side, whole in zip(sides, (old, new), strict=True):
            side[others] = sum(whole.get(name, 0) for name in rest)
    note = "These are of a few traced steps, and so rougher than the verdict. What other work hides is left out."
    for name, profile in zip(names, (before.profile, own.profile), strict=True):
        note += f" Those of {name} ran far slower than its others." * profile.is_distorted
    return [
        Part("By line, the largest change first", _side_by_side("Line", names, "ms", sides[0], sides[1], shown), [note])
    ]


def _memory(own: Breakdown, table: Table) -> Part:
    if not own.memory.keys() & {"allocator slack", GRAPHS_MEMORY}:
        return Part("Peak resident memory", table, ["The rest is Python, its libraries and the batches."])
    note = "Activations are all else that is allocated at the peak, with the gradients and the batches."
    return Part("Peak GPU memory", table, [note] if "activations" in own.memory else [])


def _shares(what: str, unit: str, amounts: dict[str, float]) -> Table:
    total = sum(amounts.values()) or 1
    rows = [[Cell(name), Cell(_ms(each)), Cell(f"{each / total:.0%}")] for name, each in amounts.items()]
    return Table([what, unit, "Share"], rows, frozenset({1, 2}))


def _side_by_side(
    what: str,
    names: tuple[str, str],
    unit: str,
    old: dict[str, float],
    new: dict[str, float],
    order: list[str] | None = None,
) -> Table:
    """With an `order`, what a side lacks took it nothing. Without, it was not measured there."""
    rows = []
    for name in order or new | old:
        known = order or (name in old and name in new)
        change = f"{new.get(name, 0) - old.get(name, 0):+z,.2f}" if known else ABSENT
        rows.append(list(map(Cell, [name, _ms(old.get(name)), _ms(new.get(name)), change])))
    return Table([what, *names, f"Change, {unit}"], rows, frozenset({1, 2, 3}))


def _json(breakdown: Breakdown) -> dict[str, Any]:
    lines = sorted(breakdown.lines, key=lambda line: -line.ms)
    result: dict[str, Any] = {
        "breakdown": [_line_json(line, breakdown.step_ms) for line in lines],
        "by_phase": breakdown.phases,
        "memory": [{"name": name, "gib": gib} for name, gib in breakdown.memory.items()],
        "profile": None,
    }
    if profile := breakdown.profile:
        facts = ("step_ms", "untraced_ms", "rank", "named_share", "idle_share")
        ceilings = profile.ceilings
        result["profile"] = {name: getattr(profile, name) for name in facts} | {
            "distorted": profile.is_distorted,
            "host_bound": profile.is_host_bound if profile.on_gpu else None,
            "launches": profile.launches if profile.on_gpu else None,
            "ceilings": [
                {"name": name, "per_s": rate, "source": "measured" if name in ceilings.measured else "data sheet"}
                for name, rate in ceilings.rates.items()
            ],
        }
    return result


def _line_json(line: Line, step_ms: float) -> dict[str, Any]:
    figures = {"name": line.name, "ms_per_step": line.ms, "share": line.ms / step_ms, "floor_ms": _floor_ms(line)}
    more = ("bound", "gain_ms", "place", "kind", "backward_ms", "calls", "flops", "bytes", "bus_bytes", "beats_ceiling")
    return figures | {name: getattr(line, name) for name in more}


def _floor_ms(line: Line) -> float | None:
    return None if line.beats_ceiling else line.floor_ms


def _ms(value: float | None) -> str:
    return ABSENT if value is None else f"{value:,.2f}"


def _scaled(value: float | None, unit: float) -> str:
    return ABSENT if not value else f"{value / unit:,.0f}" if value >= 100 * unit else f"{value / unit:,.2f}"
