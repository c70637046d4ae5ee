"""The causes that one rank's step rows show: recompiles, the allocator, garbage, data and growing memory."""

from collections.abc import Iterator

import numpy as np

from recbench.analysis.causes.cost import NEVER_HEALTHY, Cause, Cost, StepMatrix, blamed_rank
from recbench.analysis.metrics import STEPS_FOR_A_TAIL

_WINDOWS = 8
_LEAST_GROWTH_GIB, _LEAST_GROWTH_SHARE = 1 / 32, 0.02


def costs_from_rows(grid: StepMatrix) -> Iterator[Cost]:
    """A step that compiles also collects garbage and allocates. It counts for the compilation alone."""
    compiling = (grid["compiles"] + grid["compile_ms"]).any(axis=1)
    growth = _growth(grid, "gpu_alloc_gib")
    if "compiles" in grid:
        yield _recompiles(grid, compiling)
    if "malloc_retries" in grid:
        yield _allocator(grid, compiling, growing=growth is not None)
    if "gc_ms" in grid:
        yield _garbage(grid, compiling)
    if "data_ms" in grid:
        yield _data_wait(grid)
    if len(grid.steps) >= STEPS_FOR_A_TAIL and ("gpu_alloc_gib" in grid or "rss_gib" in grid):
        yield _memory_growth(grid, compiling, growth)


def _recompiles(grid: StepMatrix, compiling: np.ndarray) -> Cost:
    if not compiling.any():
        return Cost("recompile", 0)
    counts = grid["compiles"].sum(axis=0)
    evidence = f"{counts.max():,.0f} compilation(s) in {compiling.sum():,} of {len(compiling):,} steps after warm-up."
    ms = _cost_of_steps(grid, compiling, ~compiling)
    if ms is None and "compile_ms" in grid:
        ms = float(grid["compile_ms"].max(axis=1).mean())
    return _event_cost("recompile", grid, compiling, ms, evidence, counts, NEVER_HEALTHY)


def _allocator(grid: StepMatrix, compiling: np.ndarray, growing: bool) -> Cost:
    retries, mallocs = grid["malloc_retries"], grid["device_mallocs"]
    retrying = retries.any(axis=1) & ~compiling
    # Memory that grows has to come from the driver, so that is the growth's cost.
    hit = retrying | (mallocs.any(axis=1) & ~compiling & (not growing))
    if not hit.any():
        return Cost("allocator", 0)
    ms = _cost_of_steps(grid, hit, ~hit & ~compiling)
    if ms is None and retrying.any():
        ms = _cost_of_steps(grid, retrying, ~retrying & ~compiling)
    evidence = f"torch's allocator went to the driver {mallocs.sum(axis=0).max():,.0f} time(s) after warm-up."
    if not retrying.any():
        return _event_cost("allocator", grid, hit, ms, evidence, mallocs.sum(axis=0), 1)
    evidence = f"torch's allocator ran out, freed its cache and retried in {retrying.sum():,} of {len(hit):,} steps."
    return _event_cost("allocator", grid, retrying, ms, evidence, retries.sum(axis=0), NEVER_HEALTHY)


def _cost_of_steps(grid: StepMatrix, hit: np.ndarray, reference: np.ndarray) -> float | None:
    # A stall empties a GPU's queue, and the step after it is slow too, while the host fills it again.
    after = np.append(False, hit[:-1]) & reference & grid.on_gpu
    for slowed in (hit | after, hit):
        if (excess := grid.excess_over(reference & ~slowed)) is not None:
            return max(float(excess[slowed].sum()) / len(hit), 0)
    return None


def _event_cost(
    cause: Cause,
    grid: StepMatrix,
    hit: np.ndarray,
    ms: float | None,
    evidence: str,
    counts: np.ndarray,
    tolerance: float,
) -> Cost:
    if ms is None:
        ms = float(grid.step_ms.mean() - grid.step_ms.min())
        evidence += " Too few steps were spared to measure that: the estimate is what they took over the fastest."
        tolerance = 0
    return Cost(cause, ms, evidence, blamed_rank(counts, grid.ranks), grid.steps[hit].tolist(), tolerance=tolerance)


def _garbage(grid: StepMatrix, compiling: np.ndarray) -> Cost:
    paused = grid["gc_ms"] * ~compiling[:, None]
    held_up = _not_hidden(grid, paused, assume_exposed=True)
    worst = held_up.max(axis=1)
    evidence = (
        f"Python's garbage collector ran for {paused.max(axis=1).mean():,.2f} ms a step, up to {paused.max():,.0f}."
    )
    # Any long run has the odd full collection. One alone is no sign of a habit.
    once = len(worst) > 1 and worst.max() > 0.75 * worst.sum()
    evidence += " Nearly all of that was one pause." if once else ""
    return _host_cost("gc", grid, held_up, evidence, tolerance=10 if once else 1)


def _data_wait(grid: StepMatrix) -> Cost:
    waited, between = grid["data_ms"], grid.between_phases()
    if grid.on_gpu and between is not None:
        held_up = np.minimum(waited, between)
    else:
        held_up = _not_hidden(grid, waited, assume_exposed=False)
    evidence = f"The loader's next() blocked for {waited.max(axis=1).mean():,.2f} ms a step."
    evidence += " Only what left the GPU idle counts." if grid.on_gpu else ""
    return _host_cost("data_wait", grid, held_up, evidence, tolerance=1)


def _not_hidden(grid: StepMatrix, host_ms: np.ndarray, assume_exposed: bool) -> np.ndarray:
    """The part of the host's delays that made steps longer. A GPU works on through them, while it has work queued.

    What every step has cannot be told from the rows, and counts only if `assume_exposed`.
    """
    if not grid.on_gpu:
        return host_ms
    worst = host_ms.max(axis=1)
    usual = np.quantile(worst, 0.25)
    excess = grid.excess_over(worst <= usual)
    shown = (0 if excess is None else np.maximum(excess, 0) * (worst > 2 * usual)) + usual * assume_exposed
    return np.minimum(host_ms, np.broadcast_to(shown, worst.shape)[:, None])


def _host_cost(cause: Cause, grid: StepMatrix, held_up: np.ndarray, evidence: str, tolerance: float) -> Cost:
    worst = held_up.max(axis=1)  # One rank's delay is every rank's.
    rank = blamed_rank(held_up.sum(axis=0), grid.ranks)
    evidence += " The other ranks wait for this one." if rank is not None and len(grid.ranks) > 1 else ""
    steps = grid.steps[worst > max(worst.mean() / 2, 0)].tolist()
    return Cost(cause, float(worst.mean()), evidence, rank, steps, tolerance=tolerance)


def _memory_growth(grid: StepMatrix, compiling: np.ndarray, on_gpu: np.ndarray | None) -> Cost:
    # The compiler keeps what it makes.
    growth = on_gpu if on_gpu is not None else None if compiling.any() else _growth(grid, "rss_gib")
    if growth is None:
        return Cost("memory_growth", 0)
    column, ms = "rss_gib" if on_gpu is None else "gpu_alloc_gib", None
    if on_gpu is not None:
        eventful = compiling | grid["malloc_retries"].any(axis=1)
        asking = grid["device_mallocs"].any(axis=1)
        ms = _cost_of_steps(grid, asking & ~eventful, ~asking & ~eventful)
    mib, rank = float(growth.max() * 1024), blamed_rank(growth, grid.ranks)
    evidence = (
        f"Memory grows by {mib:,.3g} MiB a step, and has not levelled off. That is a finding at any cost in time."
    )
    return Cost("memory_growth", ms or 0, evidence, rank, grid.steps.tolist(), column, tolerance=0, mib_per_step=mib)


def _growth(grid: StepMatrix, column: str) -> np.ndarray | None:
    """Each rank's GiB a step, if any rank's memory rises all through the run."""
    if column not in grid or len(grid.steps) < STEPS_FOR_A_TAIL:
        return None
    # Each window's least, as a large batch raises a peak but not what is kept.
    floors = np.array([window.min(axis=0) for window in np.array_split(grid[column], _WINDOWS)])
    rises, total = np.diff(floors, axis=0), floors[-1] - floors[0]
    steady = (rises > total / _WINDOWS / 4).sum(axis=0) >= _WINDOWS - 2
    goes_on = floors[-1] - floors[_WINDOWS // 2] > total / 4
    growing = steady & goes_on & (total > np.maximum(_LEAST_GROWTH_GIB, _LEAST_GROWTH_SHARE * floors[0]))
    span = np.array_split(grid.steps, _WINDOWS)[-1][0] - grid.steps[0]
    return growing * total / span if growing.any() else None
