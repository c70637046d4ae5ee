"""The causes that lie between ranks: a straggler, and communication that nothing hides.

Collectives make all ranks' steps equally long, so the straggler is the one that waits least. What even it waits is
exposed communication. What the others wait beyond that is the straggler's.
"""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from recbench.analysis.causes.cost import ALWAYS_SOME, Cost, StepMatrix
from recbench.tracking import intervals
from recbench.tracking.runs import Run
from recbench.tracking.traces import WAIT_SPAN, Trace, spans_of

_FALSE_ALARM_RATE = 0.01
_PHASES = ("data", "copy", "input distribution", "embedding", "dense forward", "forward", "backward", "optimizer")


def has_waits(run: Run) -> bool:
    return "comm_wait_ms" in run.timed_steps and bool(run.timed_steps["comm_wait_ms"].notna().any())


def straggler_from_rows(matrix: StepMatrix) -> Cost | None:
    if "comm_wait_ms" in matrix:
        waits = [matrix["comm_wait_ms"]]
    elif "backward_ms" in matrix:
        # Plain DDP waits within backward or, after a slow optimizer, between the phases.
        waits = [matrix["backward_ms"], matrix["step_ms"] - matrix["optimizer_ms"] - matrix["data_ms"]]
    else:
        return None
    found = [straggler_from_waits(each, matrix.steps, matrix.ranks) for each in waits]
    cost = max(found, key=lambda cost: cost.ms_per_step)
    own = {phase: matrix[f"{phase}_ms"].mean(axis=0) for phase in ("data", "forward", "backward", "optimizer")}
    return replace(cost, where=_slow_part(pd.DataFrame(own, index=matrix.ranks), cost))


def exposed_from_rows(matrix: StepMatrix) -> Cost:
    ms = float(matrix["comm_wait_ms"].min(axis=1).mean())
    evidence = f"Even the rank that waits least waits {ms:,.2f} ms a step for collectives."
    return Cost("exposed_comms", ms, evidence, steps=matrix.steps.tolist(), tolerance=ALWAYS_SOME)


def costs_from_traces(traces: dict[int, Trace]) -> list[Cost]:
    """It takes every rank's."""
    ranks = list(traces)
    steps = np.array(sorted(set.intersection(*(set(trace.steps.index) for trace in traces.values()))))
    if not len(steps):
        return []
    total, exposed = np.array([_communication(trace, steps) for trace in traces.values()]).transpose(1, 2, 0)
    least = np.arange(len(steps)), exposed.argmin(axis=1)
    ms, communication = float(exposed[least].mean()), float(total[least].mean())
    overlap = 1 - ms / communication if communication else None
    evidence = f"Collectives take {communication:,.2f} ms a step, and compute hides {overlap or 0:.0%} of that."
    where = _most_exposed(traces[ranks[exposed.mean(axis=0).argmin()]])
    straggler = straggler_from_waits(exposed, steps, ranks)
    places = [_slow_part(_own_time(traces, kind), straggler) for kind in ("user_annotation", "python_line")]
    return [
        Cost("exposed_comms", ms, evidence, None, steps.tolist(), where, ALWAYS_SOME, overlap),
        replace(straggler, where=", at ".join(filter(None, places)) or None),
    ]


def straggler_from_waits(waits: np.ndarray, steps: np.ndarray, ranks: list[int]) -> Cost:
    at = int(waits.mean(axis=0).argmin())
    late = np.median(np.delete(waits, at, axis=1), axis=1) - waits[:, at]
    ms = float(late.mean())
    if len(late) < 3 or ms <= _late_by_chance(late, len(ranks)):
        return Cost("straggler", 0)
    evidence = f"The other ranks wait {ms:,.2f} ms a step longer than rank {ranks[at]}, which is to say for it."
    return Cost("straggler", ms, evidence, ranks[at], steps[late > ms / 2].tolist(), tolerance=ALWAYS_SOME)


def _late_by_chance(late: np.ndarray, ranks: int) -> float:
    """Some rank always comes last, and it could have been any. Student's t, since a trace has few steps."""
    return float(stdtrit(len(late) - 1, 1 - _FALSE_ALARM_RATE / ranks) * late.std(ddof=1) / math.sqrt(len(late)))


def _slow_part(ms_by_rank: pd.DataFrame, straggler: Cost) -> str | None:
    """The column in which the straggler loses most of its time."""
    if straggler.rank is None or ms_by_rank.empty:
        return None
    extra = ms_by_rank.loc[straggler.rank] - ms_by_rank.drop(straggler.rank).median()
    return str(extra.idxmax()) if extra.max() > straggler.ms_per_step / 2 else None


def _own_time(traces: dict[int, Trace], kind: str) -> pd.DataFrame:
    """Each rank's milliseconds a step in each phase, or on each line, without its waits."""
    by_rank = {}
    for rank, trace in traces.items():
        events = trace.of(kind)
        events = events[(events["step"] >= 0) & (events["name"].isin(_PHASES) | (kind == "python_line"))]
        own = events["ms"] - intervals.covered(spans_of(events), _stalls(trace))
        by_rank[rank] = own.groupby(events["name"]).sum() / len(trace.steps)
    return pd.DataFrame(by_rank).fillna(0).T


def _collectives(trace: Trace) -> pd.DataFrame:
    spans = trace.of("user_annotation")
    return pd.concat([trace.nccl, spans[spans["name"].str.startswith("gloo:")]])


def _stalls(trace: Trace) -> np.ndarray:
    """When a collective was under way, and no compute."""
    collectives = intervals.union(spans_of(_collectives(trace)))
    if not trace.on_gpu:
        return intervals.intersection(collectives, spans_of(trace.named(WAIT_SPAN)))
    return intervals.intersection(collectives, intervals.gaps(spans_of(trace.compute)))


def _communication(trace: Trace, steps: np.ndarray) -> tuple[list[float], list[float]]:
    """For each step, the time that its collectives took, and the part of it that was exposed."""
    collectives, stalls = _collectives(trace), _stalls(trace)
    each_step = [intervals.union(spans_of(collectives[collectives["step"] == step])) for step in steps]
    return list(map(intervals.length, each_step)), [intervals.covered(each, stalls).sum() for each in each_step]


def _most_exposed(trace: Trace) -> str | None:
    collectives = _collectives(trace).query("step >= 0")
    if collectives.empty:
        return None
    exposed = pd.Series(intervals.covered(spans_of(collectives), _stalls(trace)), collectives.index)
    name = exposed.groupby(collectives["name"]).sum().idxmax()
    worst = collectives.loc[exposed[collectives["name"] == name].idxmax()]
    line = None if trace.on_gpu else trace.line_during(worst["end"] - exposed[worst.name], worst["end"])
    return ", at ".join(filter(None, [name.partition("(")[0], line]))
