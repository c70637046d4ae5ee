"""The causes that stop the host in a GPU's trace: syncs, the loading of kernels, and calls to the driver for memory.

A wait costs nothing in itself, as the GPU works meanwhile. It costs the idle time that follows, when the queue is
empty and the host must fill it again. Had the host not been stopped, it would have been that much further ahead. So
each idle gap is charged to the latest calls that blocked, up to their length.

Tracing slows the host. That widens the gaps, but shortens the waits, as the host gets less far ahead. Both are
corrected.
"""

import numpy as np
import pandas as pd

from recbench.analysis.causes.cost import NEVER_HEALTHY, Cost
from recbench.tracking import intervals
from recbench.tracking.traces import Trace, spans_of

_SYNCS = r"cu(?:da)?(?:Stream|Device|Ctx|Event)Synchronize|cudaMemcpy(?:_|$)"
_DRAINS_A_STREAM = r"cu(?:da)?(?:Stream|Device|Ctx)Synchronize|cudaMemcpy|cudaFree(?:_|$)"
_MEMORY = r"cuda(?:Malloc|Free|HostAlloc|HostRegister|HostUnregister)|cuMem(?:Alloc|Free|Create|Map|Unmap|Release)"
# What torch calls too, and so is foreign only where its allocator left no mark.
_TORCHS_MEMORY = {"native": r"cudaHostAlloc|cuMem(?:Create|Map|Unmap|Release)", "other": r"cudaHostAlloc|.*Async"}
_CLOCK_SLACK_MS = 0.25
_BRIEF_MS = 0.05  # A small copy from pageable memory is staged, and waits for nothing.
_CALLS_LOCATED, _PLACES_SHOWN = 60, 3
_PACE_ROUNDS = 8


def blocking_costs(
    trace: Trace, rank: int, untraced_step_ms: float | None, waited_ms: float
) -> tuple[Cost, Cost, Cost]:
    """Of host syncs, of torch's own calls for memory, and of other libraries'. `waited_ms` is `comm_wait_ms`."""
    calls, share = _blocking_calls(trace), _untraced_share(trace, untraced_step_ms, waited_ms)
    waits = _untraced_waits(trace, calls, share, untraced_step_ms)
    calls["cost"] = _charge_idle_time(trace, calls, share, waits) / len(trace.steps)
    calls = calls[calls["step"] >= 0]
    syncs, own, foreign = (calls[calls["reason"] == reason] for reason in ("sync", "torch", "foreign"))

    def cost(found: pd.DataFrame, template: Cost, what: str) -> Cost:
        if found.empty:
            return Cost(template.cause, 0)
        steps, count = sorted(set(found["step"].tolist())), len(trace.steps)
        evidence = f"{len(found) / count:,.3g} {what} a step stop the host for {found['ms'].sum() / count:,.2f} ms"
        evidence += f", and leave the GPU idle for {found['cost'].sum():,.2f}."
        where = _places(trace, found)
        return Cost(template.cause, float(found["cost"].sum()), evidence, rank, steps, where, template.tolerance)

    return (
        cost(syncs, Cost("host_sync", 0), "sync(s)"),
        cost(own, Cost("allocator", 0), "call(s) to the driver by torch's allocator"),
        cost(foreign, Cost("allocator", 0, tolerance=NEVER_HEALTHY), "call(s) for memory outside torch's allocator"),
    )


def _blocking_calls(trace: Trace) -> pd.DataFrame:
    calls, kernels, copies = trace.calls, trace.of("kernel"), trace.of("gpu_memcpy")
    # Other threads, such as a loader's or NCCL's watchdog, may wait all they like.
    launching = calls.loc[calls["correlation"].isin(kernels["correlation"]), "thread"]
    calls = calls[calls["thread"].isin(launching)]
    pageable = calls["correlation"].isin(copies.loc[copies["name"].str.contains("Pageable"), "correlation"])
    pageable &= calls["ms"] > _BRIEF_MS
    for_memory = calls["name"].str.match(_MEMORY)
    calls = calls[for_memory | pageable | calls["name"].str.match(_SYNCS)]

    marks = trace.of("allocator")["start"].to_numpy()
    marked = marks.searchsorted(calls["end"] + _CLOCK_SLACK_MS) > marks.searchsorted(calls["start"] - _CLOCK_SLACK_MS)
    torchs = marked | calls["name"].str.match(_TORCHS_MEMORY["native" if trace.allocator == "native" else "other"])
    calls = calls.assign(reason=np.select([~for_memory[calls.index], torchs], ["sync", "torch"], "foreign"))
    return pd.concat([calls, _kernel_loads(trace).assign(reason="sync")]).sort_values("start")


def _kernel_loads(trace: Trace) -> pd.DataFrame:
    """A library's first use of a kernel waits for the device. The trace has no call for that, so its op stands in."""
    overheads, ops = trace.of("overhead"), trace.of("cpu_op")
    loads = overheads.loc[overheads["name"] == "Lazy Function Loading", "start"]
    innermost = {op for at in loads for op in ops.index[(ops["start"] <= at) & (ops["end"] >= at)][-1:]}
    return ops.loc[sorted(innermost)].assign(name="loading a kernel")


def _starved_gaps(trace: Trace) -> tuple[np.ndarray, np.ndarray]:
    """When the GPU had nothing to do as the host had not launched it yet, and how much of each was the host's fault.

    The rest went on waiting for data, or for other ranks.
    """
    work = trace.of("kernel", "gpu_memset").drop(trace.nccl.index)
    idle_since = work["end"].cummax().shift()
    starved = work[(work["step"] >= 0) & (work["start"] > idle_since) & (work["launched"] > idle_since - 0.01)]
    gaps = np.column_stack([idle_since[starved.index], starved["start"]])
    excused = np.concatenate([spans_of(trace.named("data")), spans_of(trace.nccl)])
    return gaps, gaps[:, 1] - gaps[:, 0] - intervals.covered(gaps, excused)


def _charge_idle_time(trace: Trace, calls: pd.DataFrame, share: float, waits: np.ndarray) -> np.ndarray:
    starts, ends = spans_of(calls).T
    charged, horizon = np.zeros(len(calls)), trace.steps["ms"].median()
    gaps, starved = _starved_gaps(trace)
    for (since, until), idle in zip(gaps, share * starved, strict=True):
        for call in reversed(range(starts.searchsorted(until))):
            if idle <= 0 or ends[call] < since - horizon:
                break
            part = min(idle, waits[call] - charged[call])
            charged[call] += part
            idle -= part
    return charged


def _untraced_waits(trace: Trace, calls: pd.DataFrame, share: float, untraced_step_ms: float | None) -> np.ndarray:
    """How long each call would block a host that is fast enough to make the step as short as an untraced one."""
    # While the GPU does nothing but wait for other ranks, a sync is part of that wait, which is counted already.
    stalls = intervals.intersection(spans_of(trace.nccl), intervals.gaps(spans_of(trace.compute)))
    for_ranks, traced = intervals.covered(spans_of(calls), stalls), (calls["step"] >= 0).to_numpy()
    waits = share * (calls["ms"].to_numpy() - for_ranks)
    if untraced_step_ms is None or (host_ms := trace.steps["ms"].sum() - calls["ms"][traced].sum()) <= 0:
        return waits
    queues, pace = _queues(trace, calls), 1.0  # The pace is the host's untraced time over its traced time.
    for _ in range(_PACE_ROUNDS):  # A faster host waits longer, which leaves it less of the step.
        for call, (work_ms, lead_ms) in queues.items():
            waits[call] = max(waits[call], (work_ms - pace * lead_ms).max())
        pace = max((untraced_step_ms * len(trace.steps) - waits[traced].sum()) / host_ms, 0)
    return waits


def _queues(trace: Trace, calls: pd.DataFrame) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """By call, for each launch since the call before: the GPU's work from there on, and the host's time to the call.

    A trace does not say which stream a call waits for, so it is taken to be that of the last launch.
    """
    work = trace.of("kernel", "gpu_memcpy", "gpu_memset").drop(trace.nccl.index)
    work = work.dropna(subset="launched").sort_values("launched")
    launched, ms, stream = (work[column].to_numpy() for column in ("launched", "ms", "thread"))
    starts, queues = calls["start"].to_numpy(), {}
    bounds = np.append(0, launched.searchsorted(starts, side="right"))
    for call in np.flatnonzero(calls["name"].str.match(_DRAINS_A_STREAM) & (np.diff(bounds) > 0)).tolist():
        latest_first = np.arange(bounds[call], bounds[call + 1])[::-1]
        own = latest_first[stream[latest_first] == stream[latest_first[0]]]
        queues[call] = ms[own].cumsum(), starts[call] - launched[own]
    return queues


def _untraced_share(trace: Trace, untraced_step_ms: float | None, waited_ms: float) -> float:
    """Tracing slows the host. This is the share of the traced idle time that an untraced step has too."""
    kernels, steps = trace.compute, len(trace.steps)
    traced = (kernels["step"] >= 0).to_numpy()
    gaps = np.column_stack([kernels["end"].cummax().shift(), kernels["start"]])
    gaps = gaps[traced & (gaps[:, 1] > gaps[:, 0])]
    in_nccl = intervals.covered(gaps, spans_of(trace.nccl)).sum()
    if (idle := np.diff(gaps).sum() - in_nccl) <= 0 or untraced_step_ms is None:
        return 1.0
    occupied = intervals.length(spans_of(kernels[traced])) + min(in_nccl, waited_ms * steps)
    return float(np.clip((untraced_step_ms * steps - occupied) / idle, 0, 1))


def _places(trace: Trace, calls: pd.DataFrame) -> str:
    """The costliest source lines, each with what it called."""
    costliest = calls.nlargest(_CALLS_LOCATED, ["cost", "ms"])
    found = pd.DataFrame(
        [
            (call.cost + call.ms / 1e6, " in ".join(filter(None, [call.name, trace.op_around(call)])), line)
            for call in costliest.itertuples()
            for line in [trace.line_during(call.start, call.end)]
        ],
        columns=["cost", "call", "line"],
    )
    # A short call may fall between two samples. It is then put where the costliest of its kind was.
    found["line"] = found["line"].fillna(found.groupby("call")["line"].transform("first")).fillna("an unsampled line")
    costs = found.groupby("line")["cost"].sum().nlargest(_PLACES_SHOWN)
    called = found.groupby("line")["call"].unique()
    return "; ".join(f"{line} ({', '.join(called[line][:2])})" for line in costs.index[costs >= costs.max() / 10])
