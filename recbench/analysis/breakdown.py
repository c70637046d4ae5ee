"""Where a step's time and memory go, and how much of that time the hardware's limits leave to be gained."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, Literal
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from recbench.analysis.attribution import BUS_COPY, COMMUNICATION, NO_MODULE, UNREAD_ID_WEIGHTS, attribute
from recbench.analysis.causes.cost import StepMatrix
from recbench.analysis.causes.run_costs import costs_of, untraced_ms
from recbench.analysis.runsets import RunSet
from recbench.counts import Count
from recbench.tracking import intervals, operators
from recbench.tracking.ceilings import BUS, CEILINGS_ARTIFACT, MEMORY, Ceilings
from recbench.tracking.runs import Run
from recbench.tracking.traces import ANNOTATION, WAIT_SPAN, Trace, spans_of

Bound = Literal["compute", "memory", "bus", "host"]

IDLE, PYTHON, DATA = "GPU idle", "outside operators", "waiting for data"
GRAPHS_MEMORY = "CUDA graphs and the rest"
HOST_BOUND_FROM = 0.2
"""The share of a step for which the GPU is idle."""

_OTHER = "other"
_MOST_DISTORTION = 1.25
_LEAST_SHARE_BY_NAME = 0.005
_WITHOUT_ARITHMETIC = (
    operators.ELEMENTWISE,
    operators.COPY,
    operators.REDUCTION,
    operators.INDEXING,
    UNREAD_ID_WEIGHTS,
)
_SUMMED = ("ms", "backward_ms", "exposed_ms", "waited_ms", "calls", "floor_ms", "flops", "bytes", "bus_bytes")


@dataclass(frozen=True)
class Line:
    """All figures are for one step. Those that are not known are None."""

    place: str
    kind: str | None
    ms: float
    backward_ms: float | None = None
    exposed_ms: float | None = None
    """What of it no other work on the compute stream hides."""
    waited_ms: float | None = None
    """How long the GPU stood idle before these kernels."""
    calls: float | None = None
    floor_ms: float | None = None
    flops: float | None = None
    bytes: float | None = None
    bus_bytes: float | None = None
    bound: Bound | None = None

    @property
    def name(self) -> str:
        return f"{self.place}: {self.kind}" if self.kind else self.place

    @property
    def beats_ceiling(self) -> bool:
        """Then its count or the ceiling is wrong, and its floor is not to be shown."""
        return self.floor_ms is not None and self.floor_ms > self.ms

    @property
    def gain_ms(self) -> float:
        """The most that the step could gain here, with the same operations."""
        room = max(self.ms - (self.floor_ms or 0), 0)
        return min(room, self.unhidden_ms)

    @property
    def unhidden_ms(self) -> float:
        return self.ms if self.exposed_ms is None else self.exposed_ms


@dataclass(frozen=True)
class Profile:
    """The traced steps, of the rank that computes most."""

    lines: list[Line]
    """The largest gain first."""
    step_ms: float
    """Their work, and for as long as an untraced step does none."""
    on_gpu: bool
    rank: int | None
    """None if there is only one."""
    launches: float
    ceilings: Ceilings
    dtypes: frozenset[str]
    has_modules: bool
    untraced_ms: float | None
    """What an untraced step takes for as much work."""

    @property
    def idle_share(self) -> float | None:
        return sum(line.ms for line in self.lines if line.place == IDLE) / self.step_ms if self.on_gpu else None

    @property
    def is_host_bound(self) -> bool:
        return (self.idle_share or 0) >= HOST_BOUND_FROM

    @property
    def is_distorted(self) -> bool:
        """Whether the traced work alone takes far longer than a whole untraced step."""
        return self.untraced_ms is not None and self.step_ms > _MOST_DISTORTION * self.untraced_ms

    @property
    def named_share(self) -> float:
        """Of the kernels' time: that on lines which name both a place and a kind."""
        work = [line for line in self.lines if line.kind]
        named = [line for line in work if line.place != NO_MODULE and line.kind != _OTHER]
        return sum(line.ms for line in named) / (sum(line.ms for line in work) or 1)


@dataclass(frozen=True)
class Breakdown:
    phases: dict[str, float] = field(default_factory=dict)
    profile: Profile | None = None
    memory: dict[str, float] = field(default_factory=dict)
    """The parts of the worst rank's peak, in GiB."""

    @property
    def lines(self) -> list[Line]:
        """The profile's, or else the phases."""
        return (
            self.profile.lines if self.profile else _ranked([Line(name, None, ms) for name, ms in self.phases.items()])
        )

    @property
    def step_ms(self) -> float:
        return self.profile.step_ms if self.profile else sum(self.phases.values())


_known: WeakKeyDictionary[RunSet, Breakdown] = WeakKeyDictionary()


def break_down(run_set: RunSet) -> Breakdown:
    if run_set not in _known:
        phases = by_phase(run_set)
        profiles = [profile for run in run_set.usable_or_all if (profile := _profile(run, phases.get("data", 0)))]
        memories = map(_memory, run_set.usable_or_all)
        memory = max(memories, key=lambda parts: (len(parts), sum(parts.values())), default={})
        _known[run_set] = Breakdown(phases, _mean(profiles) if profiles else None, memory)
    return _known[run_set]


def by_phase(run_set: RunSet) -> dict[str, float]:
    """The mean step by phase, over all ranks. `data` is only the wait that held the step up."""
    runs = [run for run in run_set.usable_or_all if len(run.timed_steps)]
    if not runs:
        return {}
    matrices = list(map(StepMatrix, runs))
    data_wait = costs_of(run_set).get("data_wait")
    parts = {"data": data_wait.ms_per_step} if data_wait else {}
    for phase in ("forward", "backward", "optimizer"):
        if all(f"{phase}_ms" in matrix for matrix in matrices):
            parts[phase] = fmean(matrix[f"{phase}_ms"].mean() for matrix in matrices)
    outside = fmean(matrix.step_ms.mean() for matrix in matrices) - sum(parts.values())
    if "data" in parts and outside < 0:  # The other ranks wait for one rank's data within their phases.
        parts["data"], outside = max(parts["data"] + outside, 0), 0
    return parts | {"other": max(outside, 0)}


def _profile(run: Run, data_ms: float) -> Profile | None:
    if not (traces := run.traces[0]):
        return None
    rank = max(traces, key=lambda rank: _computing_ms(traces[rank]))
    # The compiler runs operators of its own.
    trace = traces[rank].without(run.steps.index[run.steps.filter(["compiles"]).sum(axis=1) > 0])
    if (work := attribute(trace)).empty:
        return None
    steps, ceilings = len(trace.steps), Ceilings.of(run.json(CEILINGS_ARTIFACT), run.tags.get("hardware.gpu", ""))
    untraced = untraced_ms(run, trace.steps.index)
    step_ms = untraced or float(trace.steps["ms"].mean())
    if trace.on_gpu:
        work, busy_ms, idle_ms = _timeline(run, trace, work, step_ms)
        step_ms, rest = busy_ms + idle_ms, [Line(IDLE, None, idle_ms, bound="host")]
    else:
        waits = trace.named(WAIT_SPAN).query("step >= 0")
        rest = [
            Line("other ranks", COMMUNICATION, float(waits["ms"].sum()) / steps),
            Line(DATA, None, data_ms, bound="host"),
        ]
        busy_ms = float(work["ms"].sum()) / steps + sum(line.ms for line in rest)
        rest.append(Line(PYTHON, None, max(step_ms - busy_ms, 0), bound="host"))

    # An operator that is known only by its name gets a line if it matters.
    totals = work.groupby(["place", "kind"])["ms"].transform("sum")
    work["kind"] = work["kind"].where(work["is_kind"] | (totals >= _LEAST_SHARE_BY_NAME * work["ms"].sum()), _OTHER)
    lines = [_line(place, kind, kernels, steps, ceilings) for (place, kind), kernels in work.groupby(["place", "kind"])]
    return Profile(
        [*lines, *(line for line in rest if line.ms or line.place == IDLE)],
        max(step_ms, busy_ms),
        trace.on_gpu,
        rank if len(run.ranks) > 1 else None,
        work["correlation"].nunique() / steps,
        ceilings,
        frozenset(count.dtype for count in work["work"].dropna() if count.flops),
        not trace.of(ANNOTATION).empty,
        untraced,
    )


def _computing_ms(trace: Trace) -> float:
    return float((trace.compute if trace.on_gpu else trace.operators).query("step >= 0")["ms"].sum())


def _timeline(run: Run, trace: Trace, work: pd.DataFrame, step_ms: float) -> tuple[pd.DataFrame, float, float]:
    """The work with its `exposed_ms` and `waited_ms`, and how long the GPU is busy and idle in a step of `step_ms`."""
    computing = work["ms"].where(~work["kind"].isin((COMMUNICATION, BUS_COPY)), 0)
    on_main = work["thread"] == computing.groupby(work["thread"]).sum().idxmax()
    main, steps = spans_of(work[on_main]), len(trace.steps)
    # What other streams do before and after this runs beside steps that were not traced.
    bounds = spans_of(work[on_main | work["replayed"]])
    window = bounds.min(), bounds.max()
    spans = spans_of(work).clip(*window)
    busy_ms = intervals.length(spans) / steps
    exposed = work["ms"].where(on_main, (spans[:, 1] - spans[:, 0] - intervals.covered(spans, main)).clip(min=0))

    slowdown = 1.0
    if "gpu_clock_mhz" in run.timed_steps:  # The profiler's start lets a GPU cool, and so run faster for a while.
        ratio = run.steps["gpu_clock_mhz"].reindex(trace.steps.index).mean() / run.timed_steps["gpu_clock_mhz"].mean()
        slowdown = max(slowdown, ratio)
    # The profiler slows the host, so the trace's gaps tell where the GPU waits, but only the most that it does.
    traced_ms = max(window[1] - window[0], trace.steps["ms"].sum()) / steps
    idle_ms = float(max(min(step_ms - slowdown * busy_ms, traced_ms - busy_ms), 0))
    gaps = (work["start"] - work["end"].cummax().shift()).clip(lower=0).fillna(0)
    return work.assign(exposed_ms=exposed, waited_ms=gaps * idle_ms * steps / (gaps.sum() or 1)), busy_ms, idle_ms


def _line(place: str, kind: str, kernels: pd.DataFrame, steps: int, ceilings: Ceilings) -> Line:
    figures: dict[str, Any] = {
        name: kernels[name].sum() for name in ("ms", "exposed_ms", "waited_ms") if name in kernels
    }
    figures |= {"backward_ms": kernels["ms"][kernels["backward"]].sum()}
    if "waited_ms" in kernels:
        figures["calls"] = len(kernels)
    counts: list[Count] = kernels.dropna(subset="work").drop_duplicates("call")["work"].tolist()
    bound: Bound | None = "memory" if kind in _WITHOUT_ARITHMETIC else None
    if counts:
        figures |= {name: sum(getattr(count, name) for count in counts) for name in ("flops", "bytes", "bus_bytes")}
        floors = [_floors_ms(count, ceilings) for count in counts]
        if all(floors):
            figures["floor_ms"] = sum(max(each.values()) for each in floors)
            # A cache lowers the floor, and is no less memory for that.
            uncached = [_floors_ms(count, replace(ceilings, cache_bytes=0)) for count in counts]
            totals = {name: sum(each[name] for each in uncached) for name in uncached[0]}
            bound = max(totals, key=totals.__getitem__) if any(totals.values()) else bound
    return Line(place, kind, bound=bound, **{name: float(value) / steps for name, value in figures.items()})


def _floors_ms(count: Count, ceilings: Ceilings) -> dict[Bound, float]:
    """Empty if a ceiling is not known. A call may find up to a cache's worth of its bytes there."""
    amounts: dict[Bound, tuple[float, str]] = {
        "compute": (count.flops, count.dtype),
        "memory": (max(count.bytes - ceilings.cache_bytes, 0), MEMORY),
        "bus": (count.bus_bytes, BUS),
    }
    if any(amount and rate not in ceilings.rates for amount, rate in amounts.values()):
        return {}
    return {bound: amount and 1000 * amount / ceilings.rates[rate] for bound, (amount, rate) in amounts.items()}


def _mean(profiles: list[Profile]) -> Profile:
    """Over the repeats that are like the latest."""
    latest = profiles[-1]
    profiles = [each for each in profiles if (each.on_gpu, each.has_modules) == (latest.on_gpu, latest.has_modules)]
    by_name = defaultdict(list)
    for line in (line for profile in profiles for line in profile.lines):
        by_name[line.name].append(line)
    lines = []
    for alike in by_name.values():
        figures = {name: [getattr(line, name) for line in alike] for name in _SUMMED}
        means: Any = {name: None if None in each else sum(each) / len(profiles) for name, each in figures.items()}
        lines.append(replace(alike[-1], **means))
    step_ms, launches = np.mean([(each.step_ms, each.launches) for each in profiles], axis=0).tolist()
    untraced = [each.untraced_ms for each in profiles if each.untraced_ms]
    mean = replace(latest, lines=_ranked(lines), step_ms=step_ms, launches=launches)
    mean = replace(mean, untraced_ms=fmean(untraced) if untraced else None)
    if not mean.is_host_bound:
        return mean
    waiting = (replace(line, bound="host") if (line.waited_ms or 0) > line.ms else line for line in mean.lines)
    return replace(mean, lines=list(waiting))


def _ranked(lines: list[Line]) -> list[Line]:
    return sorted(lines, key=lambda line: -line.gain_ms)


def _memory(run: Run) -> dict[str, float]:
    if run.rows is None:
        return {}
    rows = run.rows[run.rows["step"].isin(run.timed_steps.index)] if len(run.timed_steps) else run.rows
    on_gpu = "gpu_reserved_gib" in rows and "gpu_alloc_gib" in rows
    if (column := "gpu_reserved_gib" if on_gpu else "rss_gib") not in rows or rows[column].isna().all():
        return {}
    rank = rows.groupby("rank")[column].max().idxmax()
    peaks, trace = rows[rows["rank"] == rank].max(), run.traces[0].get(rank)
    held = {name: size / 2**30 for name, size in ((trace and trace.memory) or {}).items()}
    in_use = peaks["gpu_alloc_gib" if on_gpu else "rss_gib"]
    if on_gpu and rows["gpu_alloc_gib"].hasnans:  # The allocator does not see a CUDA graph's tensors.
        held = held if sum(held.values()) <= peaks[column] else {}
        return held | {GRAPHS_MEMORY: float(peaks[column] - sum(held.values()))}
    if sum(held.values()) > in_use:  # Not all of it is resident, or torch's allocator did not make it.
        held = {}
    names = ("activations", "tensors") if on_gpu else ("activations and the rest", "resident")
    parts = held | {names[not held]: in_use - sum(held.values())}
    if on_gpu:
        parts["allocator slack"] = max(peaks[column] - in_use, 0)
    return {name: float(gib) for name, gib in parts.items()}
