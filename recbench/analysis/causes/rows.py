"""The causes that the step records show: recompiles, the allocator, garbage, data, stalls and memory."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from recbench.analysis.causes.cost import NEVER_HEALTHY, Cause, Cost, StepMatrix, blamed_rank
from recbench.analysis.metrics import STEPS_FOR_A_TAIL

_WINDOWS = 8
_LEAST_GROWTH_GIB, _LEAST_GROWTH_SHARE = 1 / 32, 0.02
_LEAST_IMBALANCE_GIB, _LEAST_IMBALANCE_SHARE = 1 / 8, 0.1
_SPREADS_TO_A_STALL, _MOST_STALLED_SHARE = 15, 0.12


def costs_from_rows(matrix: StepMatrix) -> Iterator[Cost]:
    """A step that compiles also collects garbage and allocates. It counts for the compilation alone."""
    compiling = (matrix["compiles"] + matrix["compile_ms"]).any(axis=1)
    growth = _growth(matrix, "gpu_alloc_gib")
    if "compiles" in matrix:
        yield _recompiles(matrix, compiling)
    if "malloc_retries" in matrix:
        yield _allocator(matrix, compiling, growing=growth is not None)
    if "gc_ms" in matrix:
        yield _garbage(matrix, compiling)
    if "data_ms" in matrix:
        yield _data_wait(matrix)
    if stalls := _stalls(matrix, compiling):
        yield stalls
    if len(matrix.steps) >= STEPS_FOR_A_TAIL and ("gpu_alloc_gib" in matrix or "rss_gib" in matrix):
        yield _memory_growth(matrix, compiling, growth)


def _recompiles(matrix: StepMatrix, compiling: np.ndarray) -> Cost:
    if not compiling.any():
        return Cost("recompile", 0)
    counts = matrix["compiles"].sum(axis=0)
    evidence = f"{counts.max():,.0f} compilation(s) in {compiling.sum():,} of {len(compiling):,} steps after warm-up."
    ms = matrix.cost_of_steps(compiling, ~compiling)
    if ms is None and "compile_ms" in matrix:
        ms = float(matrix["compile_ms"].max(axis=1).mean())
    return _event_cost("recompile", matrix, compiling, ms, evidence, counts, NEVER_HEALTHY)


def _allocator(matrix: StepMatrix, compiling: np.ndarray, growing: bool) -> Cost:
    retries, mallocs = matrix["malloc_retries"], matrix["device_mallocs"]
    retrying = retries.any(axis=1) & ~compiling
    # Memory that grows has to come from the driver, so that is the growth's cost.
    hit = retrying | (mallocs.any(axis=1) & ~compiling & (not growing))
    if not hit.any():
        return Cost("allocator", 0)
    ms = matrix.cost_of_steps(hit, ~hit & ~compiling)
    if ms is None and retrying.any():
        ms = matrix.cost_of_steps(retrying, ~retrying & ~compiling)
    evidence = f"torch's allocator went to the driver {mallocs.sum(axis=0).max():,.0f} time(s) after warm-up."
    if not retrying.any():
        return _event_cost("allocator", matrix, hit, ms, evidence, mallocs.sum(axis=0), 1)
    evidence = f"torch's allocator ran out, freed its cache and retried in {retrying.sum():,} of {len(hit):,} steps."
    return _event_cost("allocator", matrix, retrying, ms, evidence, retries.sum(axis=0), NEVER_HEALTHY)


def _event_cost(
    cause: Cause,
    matrix: StepMatrix,
    hit: np.ndarray,
    ms: float | None,
    evidence: str,
    counts: np.ndarray,
    tolerance: float,
) -> Cost:
    if ms is None:
        ms = float(matrix.step_ms.mean() - matrix.step_ms.min())
        evidence += " Too few steps were spared to measure that: the estimate is what they took over the fastest."
        tolerance = 0
    return Cost(cause, ms, evidence, blamed_rank(counts, matrix.ranks), matrix.steps[hit].tolist(), tolerance=tolerance)


def _garbage(matrix: StepMatrix, compiling: np.ndarray) -> Cost:
    paused = matrix["gc_ms"] * ~compiling[:, None]
    held_up = _not_hidden(matrix, paused, assume_exposed=True)
    evidence = (
        f"Python's garbage collector ran for {paused.max(axis=1).mean():,.2f} ms a step, up to {paused.max():,.0f}."
    )
    return matrix.host_cost("gc", held_up, evidence)


def _data_wait(matrix: StepMatrix) -> Cost:
    waited, between = matrix["data_ms"], matrix.between_phases()
    if matrix.on_gpu and between is not None:
        held_up = np.minimum(waited, between)
    else:
        held_up = _not_hidden(matrix, waited, assume_exposed=False)
    evidence = f"The loader blocked for {waited.max(axis=1).mean():,.2f} ms a step."
    evidence += " Only what left the GPU idle counts." if matrix.on_gpu else ""
    return matrix.host_cost("data_wait", held_up, evidence)


def _not_hidden(matrix: StepMatrix, host_ms: np.ndarray, assume_exposed: bool) -> np.ndarray:
    """The part of the host's delays that made steps longer. A GPU works on through them, while it has work queued.

    What every step has cannot be told from the rows, and counts only if `assume_exposed`.
    """
    if not matrix.on_gpu:
        return host_ms
    worst = host_ms.max(axis=1)
    usual = np.quantile(worst, 0.25)
    excess = matrix.excess_over(worst <= usual)
    shown = (0 if excess is None else np.maximum(excess, 0) * (worst > 2 * usual)) + usual * assume_exposed
    return np.minimum(host_ms, np.broadcast_to(shown, worst.shape)[:, None])


def _stalls(matrix: StepMatrix, compiling: np.ndarray) -> Cost | None:
    """The few steps that are far longer than the others, for no reason that the rows show."""
    eventful = compiling | (matrix["malloc_retries"] + matrix["device_mallocs"]).any(axis=1)
    if (excess := matrix.excess_over(~eventful)) is None:
        return None
    delays = (matrix["data_ms"] + matrix["gc_ms"] + matrix["cpu_wait_ms"]).max(axis=1)
    excess -= np.maximum(delays - np.median(delays), 0)
    if 1 < (updating := matrix["optimizer_ms"].any(axis=1)).sum() < len(excess) / 2:  # Gradients are accumulated.
        excess[updating] -= np.median(excess[updating])
    spread = np.median(np.abs(excess - np.median(excess)))
    hit = ~eventful & (excess > max(matrix.stall_ms, _SPREADS_TO_A_STALL * spread))
    if hit.sum() > max(2, _MOST_STALLED_SHARE * len(hit)):  # So many are how this training goes, unless they are gross.
        hit &= excess > matrix.gross_stall_ms
    if not hit.any():
        return Cost("stall", 0)
    longest = int(np.where(hit, excess, 0).argmax())
    evidence = f"Step {matrix.steps[longest]:,} took {matrix.step_ms[longest]:,.0f} ms"
    evidence += f", where {matrix.usual_ms:,.2f} is usual."
    evidence += f" It is the longest of {hit.sum():,} such steps." if hit.sum() > 1 else ""
    own = matrix["step_ms"] - matrix["comm_wait_ms"]
    rank = blamed_rank(own[hit].sum(axis=0), matrix.ranks)
    tolerance = 0 if excess[longest] > matrix.gross_stall_ms else NEVER_HEALTHY
    ms, steps = float(excess[hit].sum() / len(hit)), matrix.steps[hit].tolist()
    return Cost("stall", ms, evidence, rank, steps, tolerance=tolerance)


def memory_imbalance(matrix: StepMatrix, plan: dict[str, Any]) -> Cost | None:
    """A rank that holds far more than the others in nearly every step, beyond what the sharding plan gives it."""
    if len(matrix.steps) < 5 + math.log2(len(matrix.ranks)):  # Or some rank may just have had the heavier batches.
        return None
    if "gpu_alloc_gib" not in matrix and "rss_gib" not in matrix:
        return None
    planned = {each["rank"]: each for each in plan.get("ranks", [])} if "imbalance" in plan else {}
    for column, tables in (("gpu_alloc_gib", "hbm_gib"), ("rss_gib", "host_gib")):
        held = matrix[column] - [planned.get(rank, {}).get(tables, 0) for rank in matrix.ranks]
        at = int(np.median(held, axis=0).argmax())
        others = np.median(np.delete(matrix[column], at, axis=1))
        more = held[:, at] - np.median(np.delete(held, at, axis=1), axis=1)
        if others and np.quantile(more, 0.05) > max(_LEAST_IMBALANCE_GIB, _LEAST_IMBALANCE_SHARE * others):
            rank = matrix.ranks[at]
            evidence = f"Rank {rank} holds {np.median(more) * 1024:,.0f} MiB more than the others' {others * 1024:,.0f}"
            evidence += ", apart from its tables." if planned else "."
            return Cost("memory_imbalance", 0, evidence, rank, matrix.steps.tolist(), column, tolerance=0)
    return Cost("memory_imbalance", 0)


def _memory_growth(matrix: StepMatrix, compiling: np.ndarray, on_gpu: np.ndarray | None) -> Cost:
    # The compiler keeps what it makes.
    growth = on_gpu if on_gpu is not None else None if compiling.any() else _growth(matrix, "rss_gib")
    if growth is None:
        return Cost("memory_growth", 0)
    column, ms = "rss_gib" if on_gpu is None else "gpu_alloc_gib", None
    if on_gpu is not None:
        eventful = compiling | matrix["malloc_retries"].any(axis=1)
        asking = matrix["device_mallocs"].any(axis=1)
        ms = matrix.cost_of_steps(asking & ~eventful, ~asking & ~eventful)
    mib, rank = float(growth.max() * 1024), blamed_rank(growth, matrix.ranks)
    evidence = (
        f"Memory grows by {mib:,.3g} MiB a step, and has not levelled off. That is a finding at any cost in time."
    )
    return Cost("memory_growth", ms or 0, evidence, rank, matrix.steps.tolist(), column, tolerance=0, mib_per_step=mib)


def _growth(matrix: StepMatrix, column: str) -> np.ndarray | None:
    """Each rank's GiB a step, if any rank's memory rises all through the run."""
    if column not in matrix or len(matrix.steps) < STEPS_FOR_A_TAIL:
        return None
    # Each window's least, as a large batch raises a peak but not what is kept.
    floors = np.array([window.min(axis=0) for window in np.array_split(matrix[column], _WINDOWS)])
    rises, total = np.diff(floors, axis=0), floors[-1] - floors[0]
    steady = (rises > total / _WINDOWS / 4).sum(axis=0) >= _WINDOWS - 2
    goes_on = floors[-1] - floors[_WINDOWS // 2] > total / 4
    growing = steady & goes_on & (total > np.maximum(_LEAST_GROWTH_GIB, _LEAST_GROWTH_SHARE * floors[0]))
    span = np.array_split(matrix.steps, _WINDOWS)[-1][0] - matrix.steps[0]
    return growing * total / span if growing.any() else None
