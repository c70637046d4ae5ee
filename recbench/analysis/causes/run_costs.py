"""Every cause that can be checked in a group's runs, from their rows and their traces together."""

from dataclasses import replace
from functools import cache
from statistics import fmean

import numpy as np
import pandas as pd

from recbench.analysis.causes import ranks
from recbench.analysis.causes.blocking import blocking_costs
from recbench.analysis.causes.cost import Cause, Cost, StepMatrix, blamed_rank
from recbench.analysis.causes.rows import costs_from_rows
from recbench.analysis.runsets import RunSet
from recbench.tracking.runs import Run


@cache
def costs_of(group: RunSet) -> dict[Cause, Cost]:
    """The mean over the runs in which a cause could be checked, with the details of its middle one."""
    surveys = [_survey(run) for run in group.examined]
    costs = {}
    for cause in dict.fromkeys(cause for each in surveys for cause in each):
        found = sorted((each[cause] for each in surveys if cause in each), key=lambda cost: cost.ms_per_step)
        seen = [cost for cost in found if cost.evidence] or found
        typical = seen[len(seen) // 2]
        if len(seen) < len(found):
            typical = replace(typical, evidence=f"{typical.evidence} Seen in {len(seen)} of {len(found)} runs.")
        costs[cause] = replace(typical, ms_per_step=fmean(cost.ms_per_step for cost in found))
    return costs


def _survey(run: Run) -> dict[Cause, Cost]:
    """A cause that was checked and not found is there, at no cost."""
    costs: dict[Cause, Cost] = {}
    grid = StepMatrix(run) if len(run.timed_steps) else None
    if grid:
        costs |= {cost.cause: cost for cost in costs_from_rows(grid)}
        if len(run.ranks) > 1 and (straggler := ranks.straggler_from_rows(grid)):
            costs["straggler"] = straggler

    traces = run.traces[0]
    if traces and next(iter(traces.values())).on_gpu:
        stalls = sum(costs[cause].ms_per_step for cause in costs if cause in ("gc", "recompile"))
        stalled = run.steps.index[run.steps.filter(["gc_ms", "compile_ms"]).sum(axis=1) > run.steps["step_ms"] / 20]
        calm = {rank: trace.without(stalled) for rank, trace in traces.items()}
        by_rank = [
            blocking_costs(trace, rank, untraced_ms(run, trace.steps.index, stalls)) for rank, trace in calm.items()
        ]
        syncs, own, foreign = (_worst_rank(list(each), list(traces)) for each in zip(*by_rank, strict=True))
        costs["host_sync"] = syncs
        growing = "memory_growth" in costs and costs["memory_growth"].where == "gpu_alloc_gib"
        costs["allocator"] = _allocator(costs.get("allocator"), None if growing else own, foreign)
    if len(traces) == len(run.ranks) > 1:
        for cost in ranks.costs_from_traces(traces):
            known = costs.get(cost.cause)
            costs[cost.cause] = _straggler(known, cost, "comm_wait_ms" in run.steps) if known else cost
    if "straggler" in costs:
        costs["straggler"] = _beyond_known_causes(costs)
    return costs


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
    """The rows have many more steps. The trace adds the place, and a straggler that plain DDP's backward hides."""
    if not rows_have_waits and traced.ms_per_step > 2 * from_rows.ms_per_step:
        return traced
    return replace(from_rows, where=traced.where) if traced.where and traced.rank == from_rows.rank else from_rows


def _beyond_known_causes(costs: dict[Cause, Cost]) -> Cost:
    """A rank that is late for its loader, say, is reported for that, and not a second time."""
    straggler = costs["straggler"]
    known = sum(cost.ms_per_step for cost in costs.values() if cost is not straggler and cost.rank == straggler.rank)
    return replace(straggler, ms_per_step=max(straggler.ms_per_step - known, 0))
