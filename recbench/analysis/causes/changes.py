"""What each cause costs a candidate beyond what it costs the baseline. A saving is negative."""

from dataclasses import replace
from statistics import fmean, median

from recbench.analysis.causes.cost import Cause, Cost
from recbench.analysis.causes.grid import Grid
from recbench.analysis.causes.kernels import kernel_change
from recbench.analysis.causes.ranks import exposed_from_rows
from recbench.analysis.causes.survey import costs_of
from recbench.analysis.groups import Group
from recbench.tracking.trace import Trace

_MOST_MS_TO_TOUCH_A_MIB = 3  # Its 256 page faults, in a slow virtual machine.


def changes(baseline: Group, candidate: Group, difference_ms: float) -> dict[Cause, Cost]:
    before, after = costs_of(baseline), costs_of(candidate)
    if "exposed_comms" not in before or "exposed_comms" not in after:
        old, new = _exposed_by_rows(baseline), _exposed_by_rows(candidate)
        if old and new:
            before, after = before | {"exposed_comms": old}, after | {"exposed_comms": new}
    found = {cause: _change(before.get(cause), cost, baseline.name) for cause, cost in after.items()}

    if baseline.traces and candidate.traces and baseline.traces[0].on_gpu == candidate.traces[0].on_gpu:
        kernels = kernel_change(_without_compiling(baseline), _without_compiling(candidate))
        # A kernel that only fills time in which the GPU was idle costs nothing.
        left = difference_ms - sum(cost.ms_per_step for cost in found.values())
        found["kernel"] = replace(kernels, ms_per_step=median([0, kernels.ms_per_step, left]))
        if not candidate.traces[0].on_gpu and "memory_growth" in found:
            found |= _page_faults_as_growth(found["kernel"], found["memory_growth"])
    return found


def _without_compiling(group: Group) -> list[Trace]:
    """The compiler runs operators of its own, which count under `recompile`."""
    return [
        trace.without(run.steps.index[run.steps.filter(["compiles"]).sum(axis=1) > 0])
        for run in group.examined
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


def _exposed_by_rows(group: Group) -> Cost | None:
    found = [
        exposed_from_rows(Grid(run)) for run in group.examined if len(run.timed_steps) and "comm_wait_ms" in run.steps
    ]
    return replace(found[0], ms_per_step=fmean(cost.ms_per_step for cost in found)) if found else None


def _page_faults_as_growth(kernels: Cost, growth: Cost) -> dict[Cause, Cost]:
    """On a CPU, new memory slows the operator that first touches it."""
    if not 0 < kernels.ms_per_step <= _MOST_MS_TO_TOUCH_A_MIB * (growth.mib_per_step or 0):
        return {}
    growth = _remark(growth, f"Touching it is the likely reason that {kernels.evidence}")
    return {"kernel": Cost("kernel", 0), "memory_growth": replace(growth, ms_per_step=kernels.ms_per_step)}
