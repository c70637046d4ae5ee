"""What each cause costs a set of runs, from step records and traces together, and what it costs beyond a baseline."""

from dataclasses import replace
from statistics import fmean, median
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from recbench.analysis.causes import machine, ranks
from recbench.analysis.causes.blocking import blocking_costs
from recbench.analysis.causes.cost import Cause, Cost, StepMatrix, blamed_rank
from recbench.analysis.causes.rows import costs_from_rows, memory_imbalance
from recbench.analysis.runsets import RunSet
from recbench.columns import THROTTLE_REASONS
from recbench.tracking.runs import Run
from recbench.tracking.traces import Trace, short_name

# How many times as long a kernel must take to count as changed. A CPU's are at the mercy of the other processes.
_FACTOR_ON_GPU, _FACTOR_ON_CPU = 1.05, 1.5
_NO_KERNEL = r"nccl|c10d::|autograd::|record_param_comms|Torch-Compiled|TorchDynamo"
_KERNELS_SHOWN = 3
_MOST_MS_TO_TOUCH_A_MIB = 3  # Its 256 page faults, in a slow virtual machine.

# A baseline's traces would otherwise be searched again for each of its candidates.
_known_costs: WeakKeyDictionary[Run, dict[Cause, Cost]] = WeakKeyDictionary()


def costs_of(run_set: RunSet) -> dict[Cause, Cost]:
    """The mean over the runs in which a cause could be checked, with the details of its middle one."""
    for run in set(run_set.usable_or_all).difference(_known_costs):
        _known_costs[run] = _run_costs(run)
    by_run = [_known_costs[run] for run in run_set.usable_or_all]
    costs = {}
    for cause in dict.fromkeys(cause for each in by_run for cause in each):
        found = sorted((each[cause] for each in by_run if cause in each), key=lambda cost: cost.ms_per_step)
        seen = [cost for cost in found if cost.evidence] or found
        typical = seen[len(seen) // 2]
        if len(seen) < len(found):
            typical = replace(typical, evidence=f"{typical.evidence} Seen in {len(seen)} of {len(found)} runs.")
        costs[cause] = replace(typical, ms_per_step=fmean(cost.ms_per_step for cost in found))
    return costs


def _run_costs(run: Run) -> dict[Cause, Cost]:
    """A cause that was checked and not found is there, at no cost."""
    costs: dict[Cause, Cost] = {}
    matrix = StepMatrix(run) if len(run.timed_steps) else None
    if matrix:
        costs |= {cost.cause: cost for cost in costs_from_rows(matrix)}
        if len(run.ranks) > 1 and (straggler := ranks.straggler_from_rows(matrix)):
            costs["straggler"] = straggler
        if len(run.ranks) > 1 and (imbalance := memory_imbalance(matrix, run.json("sharding_plan"))):
            costs["memory_imbalance"] = imbalance
        if any(f"throttled/{reason}" in matrix for reason in THROTTLE_REASONS):
            costs["throttling"] = machine.throttling(matrix)
        if "cpu_wait_ms" in matrix:
            costs = _beside_a_busy_machine(costs, machine.busy_machine(matrix), matrix.step_ms.mean())

    traces = run.traces[0]
    if traces and next(iter(traces.values())).on_gpu:
        stalls = sum(costs[cause].ms_per_step for cause in costs if cause in ("gc", "recompile"))
        stalled = run.steps.index[run.steps.filter(["gc_ms", "compile_ms"]).sum(axis=1) > run.steps["step_ms"] / 20]
        calm = {rank: trace.without(stalled) for rank, trace in traces.items()}
        waited = dict(zip(run.ranks, matrix["comm_wait_ms"].mean(axis=0), strict=True)) if matrix else {}
        by_rank = [
            blocking_costs(trace, rank, untraced_ms(run, trace.steps.index, stalls), waited.get(rank, 0))
            for rank, trace in calm.items()
        ]
        syncs, own, foreign = (_worst_rank(list(each), list(traces)) for each in zip(*by_rank, strict=True))
        costs["host_sync"] = syncs
        growing = "memory_growth" in costs and costs["memory_growth"].where == "gpu_alloc_gib"
        costs["allocator"] = _allocator(costs.get("allocator"), None if growing else own, foreign)
    if len(traces) == len(run.ranks) > 1:
        for cost in ranks.costs_from_traces(traces):
            known = costs.get(cost.cause)
            costs[cost.cause] = _straggler(known, cost, ranks.has_waits(run)) if known else cost
    if "straggler" in costs:
        costs["straggler"] = _beyond_known_causes(costs)
    return costs


def _beside_a_busy_machine(costs: dict[Cause, Cost], busy: Cost, step_ms: float) -> dict[Cause, Cost]:
    """The wait for a core stretches all of the host's work, and counts once."""
    share = busy.ms_per_step / step_ms
    stretched = costs.keys() & ("data_wait", "gc", "recompile") if share >= machine.LEAST_WAIT_SHARE else ()
    own = {cause: replace(costs[cause], ms_per_step=costs[cause].ms_per_step * (1 - share)) for cause in stretched}
    return costs | own | {"busy_machine": busy}


def untraced_ms(run: Run, traced_steps: pd.Index, stalls_ms: float = 0) -> float | None:
    """What the traced steps would have taken, for their amount of work, and without stalls of other causes."""
    if not len(timed := run.timed_steps):
        return None
    work = next((column for column in ("flops", "tokens") if column in timed and timed[column].mean() > 0), None)
    traced = run.steps[work].reindex(traced_steps).mean() / timed[work].mean() if work else 1.0
    return float((timed["step_ms"].mean() - stalls_ms) * np.nan_to_num(traced, nan=1.0))


def _worst_rank(costs: list[Cost], traced_ranks: list[int]) -> Cost:
    amounts = np.array([cost.ms_per_step for cost in costs])
    return replace(costs[int(amounts.argmax())], rank=blamed_rank(amounts, traced_ranks))


def _allocator(from_rows: Cost | None, own: Cost | None, foreign: Cost) -> Cost:
    """The rows and the trace both see torch's allocator, and each can miss some. Only the trace sees the others."""
    seen = [cost for cost in (from_rows, own) if cost and cost.evidence]
    parts = [foreign] if foreign.evidence else []
    if seen:
        ms, where = max(cost.ms_per_step for cost in seen), own.where if own else None
        parts.append(replace(seen[0], ms_per_step=ms, where=where))
    if not parts:
        return foreign
    parts.sort(key=lambda cost: -cost.ms_per_step)
    return replace(
        parts[0],
        ms_per_step=sum(cost.ms_per_step for cost in parts),
        evidence=" ".join(cost.evidence for cost in parts),
        where="; ".join(cost.where for cost in parts if cost.where) or None,
    )


def _straggler(from_rows: Cost, traced: Cost, rows_have_waits: bool) -> Cost:
    """The rows have more steps, and no profiler slowed them. The trace adds the place, or else the waits."""
    if not rows_have_waits and traced.ms_per_step > 2 * from_rows.ms_per_step:
        return traced
    return replace(from_rows, where=traced.where) if traced.where and traced.rank == from_rows.rank else from_rows


def _beyond_known_causes(costs: dict[Cause, Cost]) -> Cost:
    """A rank that is late for its loader, say, is reported for that, and not a second time."""
    straggler = costs["straggler"]
    known = sum(cost.ms_per_step for cost in costs.values() if cost is not straggler and cost.rank == straggler.rank)
    return replace(straggler, ms_per_step=max(straggler.ms_per_step - known, 0))


def changes(baseline: RunSet, candidate: RunSet, difference_ms: float) -> dict[Cause, Cost]:
    """What each cause, and the kernels, cost the candidate beyond the baseline. A saving is negative."""
    before, after = costs_of(baseline), costs_of(candidate)
    if "exposed_comms" not in before or "exposed_comms" not in after:
        old, new = _exposed_by_rows(baseline), _exposed_by_rows(candidate)
        if old and new:
            before, after = before | {"exposed_comms": old}, after | {"exposed_comms": new}
    found = {cause: _change(before.get(cause), cost, baseline.name) for cause, cost in after.items()}
    if clocks := machine.throttling_change(baseline, candidate, after.get("throttling", Cost("throttling", 0))):
        found["throttling"] = clocks
    # Each of these is the most that it can have cost. An idle GPU's clock, say, costs nothing.
    if "busy_machine" in found:
        found["busy_machine"] = _within(found["busy_machine"], difference_ms)
    if throttling := found.pop("throttling", None):
        found["throttling"] = _within(throttling, difference_ms - _sum(found))

    if baseline.traces and candidate.traces and baseline.traces[0].on_gpu == candidate.traces[0].on_gpu:
        kernels = kernel_change(_without_compiling(baseline), _without_compiling(candidate))
        # A kernel that only fills time in which the GPU was idle costs nothing.
        found["kernel"] = _within(kernels, difference_ms - _sum(found))
        if not candidate.traces[0].on_gpu and "memory_growth" in found:
            found |= _page_faults_as_growth(found["kernel"], found["memory_growth"])
    return found


def _sum(costs: dict[Cause, Cost]) -> float:
    return sum(cost.ms_per_step if cost.borne_out_ms is None else cost.borne_out_ms for cost in costs.values())


def _within(cost: Cost, difference_ms: float) -> Cost:
    return replace(cost, borne_out_ms=median([0, cost.ms_per_step, difference_ms]))


def _without_compiling(run_set: RunSet) -> list[Trace]:
    """The compiler runs operators of its own, which count under `recompile`."""
    return [
        trace.without(run.steps.index[run.steps.filter(["compiles"]).sum(axis=1) > 0])
        for run in run_set.usable_or_all
        for trace in run.traces[0].values()
    ]


def _change(old: Cost | None, new: Cost, baseline: str) -> Cost:
    if old is None:
        return _remark(new, f"It could not be checked in {baseline}, so it may not be new.")
    ms = new.ms_per_step - old.ms_per_step
    # What is a finding at any cost is one here only if the baseline lacks it, or has far less of it.
    if new.tolerance == 0 and (old.tolerance or (new.mib_per_step or 0) > 2 * (old.mib_per_step or 0)):
        return replace(new, ms_per_step=max(ms, 0))
    cost = old if ms < 0 else new
    if ms > 0 and old.ms_per_step > new.ms_per_step / 20:
        cost = _remark(new, f"It costs {baseline} {old.ms_per_step:,.2f} ms too.")
    return replace(cost, ms_per_step=ms, tolerance=cost.tolerance or 1)


def _remark(cost: Cost, sentence: str) -> Cost:
    return replace(cost, evidence=f"{cost.evidence} {sentence}") if cost.evidence else cost


def _exposed_by_rows(run_set: RunSet) -> Cost | None:
    found = [ranks.exposed_from_rows(StepMatrix(run)) for run in run_set.usable_or_all if ranks.has_waits(run)]
    return replace(found[0], ms_per_step=fmean(cost.ms_per_step for cost in found)) if found else None


def _page_faults_as_growth(kernels: Cost, growth: Cost) -> dict[Cause, Cost]:
    """On a CPU, new memory slows the operator that first touches it."""
    if not 0 < (ms := kernels.borne_out_ms or 0) <= _MOST_MS_TO_TOUCH_A_MIB * (growth.mib_per_step or 0):
        return {}
    growth = _remark(growth, f"Touching it is the likely reason that {kernels.evidence}")
    return {"kernel": Cost("kernel", 0), "memory_growth": replace(growth, ms_per_step=ms)}


def kernel_change(baseline: list[Trace], candidate: list[Trace]) -> Cost:
    """The net of all that changed, as a new kernel often replaces an old one. It is negative for a gain."""
    before, after = _by_step(baseline), _by_step(candidate)
    names = before["ms"].columns.union(after["ms"].columns)
    (old, old_calls), (new, new_calls) = (
        [side[what].reindex(columns=names, fill_value=0) for what in ("ms", "calls")] for side in (before, after)
    )
    factor, drift = _FACTOR_ON_GPU, 1.0
    if not candidate[0].on_gpu:
        ratios = (new.mean() / old.mean())[(old.mean() > 0) & (new.mean() > 0)]
        factor, drift = _FACTOR_ON_CPU, float(ratios.median()) if len(ratios) else 1.0
    calls = new_calls.mean() / old_calls.mean()
    more = (calls > 1.2) | (new.quantile(0.25) > factor * max(drift, 1) * old.quantile(0.75))
    less = (calls < 1 / 1.2) | (factor * new.quantile(0.75) < min(drift, 1) * old.quantile(0.25))
    changes = (new.mean() - old.mean())[more | less]
    if changes.empty:
        return Cost("kernel", 0)

    ms = float(changes.sum())
    largest = (changes * np.sign(ms)).nlargest(_KERNELS_SHOWN)
    shown = largest.index[largest >= largest.max() / 10]
    evidence = " ".join(
        f"{short_name(name)} takes {new[name].mean():,.2f} ms a step in {new_calls[name].mean():,.3g} call(s), "
        f"against {old[name].mean():,.2f} in {old_calls[name].mean():,.3g}."
        for name in shown
    )
    steps = sorted({int(step) for trace in candidate for step in trace.steps.index})
    return Cost("kernel", ms, evidence, None, steps, _describe(shown[0], (candidate if ms > 0 else baseline)[0]))


def _by_step(traces: list[Trace]) -> pd.DataFrame:
    """A row for each step of each trace, with each kernel's `ms` and `calls`."""
    tables = []
    for trace in traces:
        work = trace.of("kernel") if trace.on_gpu else trace.operators
        work = work[(work["step"] >= 0) & ~work["name"].str.match(_NO_KERNEL)]
        table = work.groupby(["step", "name"])["ms"].agg(ms="sum", calls="size").unstack()
        tables.append(table.reindex(trace.steps.index))
    return pd.concat(tables).fillna(0)


def _describe(name: str, trace: Trace) -> str:
    """The kernel, and the operator that launched it."""
    launches = trace.calls[trace.calls["correlation"].isin(trace.of("kernel").query("name == @name")["correlation"])]
    operator = next((trace.op_around(launch) for launch in launches.itertuples()), None)
    return " in ".join(filter(None, [short_name(name), operator]))
