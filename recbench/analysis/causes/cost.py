"""One cause's cost, what to do about each cause, and the arrays of steps by ranks that costs come from."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from recbench.analysis.metrics import value_of
from recbench.tracking.runs import Run

Cause = Literal[
    "data_wait", "gc", "allocator", "host_sync", "recompile", "exposed_comms", "straggler", "kernel", "memory_growth",
    "busy_machine", "throttling", "stall", "memory_imbalance",
]  # fmt: skip
ADVICE: dict[Cause, str] = {
    "data_wait": "Add loader workers, make each batch cheaper, or make the batches before training (data.pool).",
    "gc": "Call gc.freeze() after set-up, drop any gc.collect() from the step, and make fewer cyclic objects.",
    "allocator": "Keep buffers from step to step, and at one size. Have libraries take memory from torch's allocator. "
    "Against fragmentation, try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
    "host_sync": "Keep the value on the device (recbench.report takes tensors), take sizes from the host, and copy "
    "from pinned memory with non_blocking=True. If kernels are being loaded, warm up over the range of shapes.",
    "recompile": "Mark sizes that change as dynamic, or pad them to a few values, and keep them out of Triton's "
    "constexpr arguments. TORCH_LOGS=recompiles names the guard that failed. Under CUDA graphs, each new "
    "shape is captured once, so warm up for longer, or pad to fewer sizes.",
    "exposed_comms": "Start collectives earlier and wait for them later (async_op=True, a sparse_dist pipeline), or "
    "send less.",
    "straggler": "Even out the ranks' samples (model.balance) and tables, or look for a fault in that device or host.",
    "kernel": "Open both traces in Perfetto, and see what launches it and with which shapes.",
    "memory_growth": "Look for tensors that outlive their step, such as outputs kept in a list without .detach().",
    "busy_machine": "Stop what else is running, or ask for more cores. If the job crowds itself, use fewer ranks, "
    "loader workers or threads. In a script of your own, OMP_WAIT_POLICY=passive keeps idle threads from spinning.",
    "throttling": "See `nvidia-smi -q -d PERFORMANCE,POWER,TEMPERATURE`, and measure again on another GPU.",
    "stall": "Look for what happens at that step: a log, a checkpoint or an evaluation that is not paused, a slow file "
    "system, or another job. If it recurs, set profile_start to trace it.",
    "memory_imbalance": "Look for what only that rank keeps, such as gathered outputs, or a checkpoint that every rank "
    "loaded onto one GPU. The fullest rank is the first to run out.",
}
_LEAST_REFERENCE_STEPS = 3
_PHASES = ("forward_ms", "backward_ms", "optimizer_ms")


@dataclass(frozen=True)
class Cost:
    cause: Cause
    ms_per_step: float
    evidence: str = ""
    rank: int | None = None
    """None if it is not one rank's alone."""
    steps: list[int] = field(default_factory=list)
    where: str | None = None
    tolerance: float = 1.0
    """It is a finding once it takes this many times the threshold's share of the step."""
    overlap_share: float | None = None
    mib_per_step: float | None = None
    borne_out_ms: float | None = None
    """Of a cost that may be hidden, how much the difference in step time has room for. That decides if it counts."""


NEVER_HEALTHY = 0.2
"""The tolerance for what no healthy run does after warm-up."""
ALWAYS_SOME = 2.0
"""The tolerance for the waits that healthy runs have too."""


def blamed_rank(amounts: np.ndarray, ranks: list[int]) -> int | None:
    """The rank with over twice any other's amount."""
    order = np.argsort(amounts)
    return ranks[order[-1]] if len(ranks) == 1 or amounts[order[-1]] > 2 * amounts[order[-2]] else None


class StepMatrix:
    def __init__(self, run: Run) -> None:
        assert run.rows is not None
        self.ranks, self.steps = run.ranks, run.timed_steps.index.to_numpy()
        self._rows, self._timed = run.rows, np.isin(run.steps.index, self.steps, kind="table")
        self.on_gpu = "gpu_ms" in self
        self.step_ms = self["step_ms"].max(axis=1)
        self.usual_ms = float(np.median(self.step_ms))
        self.stall_ms, self.gross_stall_ms = max(50, 2 * self.usual_ms), max(1000, 10 * self.usual_ms)
        """What a step has to lose to be a stall, and to be a finding in a run of any length."""
        self.gpu_busy_ms = value_of("gpu_busy_ms", run)
        self.work = next((self[column].max(axis=1) for column in ("flops", "tokens") if column in self), None)

    def __contains__(self, column: str) -> bool:
        """Whether any timed step has it."""
        return column in self._rows and bool(self._of_timed_steps(self._rows[column].notna().to_numpy()).any())

    def __getitem__(self, column: str) -> np.ndarray:
        """[steps, ranks], with 0 for what was not measured."""
        if column not in self._rows:
            return np.zeros((len(self.steps), len(self.ranks)))
        return self._of_timed_steps(self._rows[column].to_numpy(float, na_value=0))

    def between_phases(self) -> np.ndarray | None:
        """The time outside the forward, backward and optimizer phases. On a GPU, most of it is idle."""
        if "forward_ms" not in self or "backward_ms" not in self:
            return None
        return np.maximum(self["step_ms"] - sum(self[phase] for phase in _PHASES), 0)

    def excess_over(self, reference: np.ndarray) -> np.ndarray | None:
        """How much longer each step took than a `reference` step with its work. None if those are too few."""
        if reference.sum() < _LEAST_REFERENCE_STEPS:
            return None
        times = self.step_ms
        if self.work is not None and np.ptp(work := self.work[reference]) > 0.05 * work.mean():
            # A median slope, which a stall cannot pull towards itself.
            more_work, more_ms = work - np.median(work), times[reference] - np.median(times[reference])
            far = np.abs(more_work) >= np.median(np.abs(more_work[more_work != 0]))
            slope = float(np.median(more_ms[far] / more_work[far]))
            times = times - max(slope, 0) * self.work
        return times - np.median(times[reference])

    def cost_of_steps(self, hit: np.ndarray, reference: np.ndarray) -> float | None:
        """What the steps that were `hit` took beyond the `reference` ones, spread over all steps."""
        # A stall empties a GPU's queue, and the step after it is slow too, while the host fills it again.
        after = np.append(False, hit[:-1]) & reference & self.on_gpu
        for slowed in (hit | after, hit):
            if (excess := self.excess_over(reference & ~slowed)) is not None:
                return max(float(excess[slowed].sum()) / len(hit), 0)
        return None

    def host_cost(self, cause: Cause, held_up: np.ndarray, evidence: str, tolerance: float = 1) -> Cost:
        worst = held_up.max(axis=1)  # One rank's delay is every rank's.
        rank = blamed_rank(held_up.sum(axis=0), self.ranks)
        evidence += " The other ranks wait for this one." if rank is not None and len(self.ranks) > 1 else ""
        steps, longest = self.steps[worst > max(worst.mean() / 2, 0)].tolist(), self.steps[worst.argmax()]
        once = len(worst) > 1 and worst.max() > max(0.75 * worst.sum(), self.stall_ms)
        if once or worst.max() > self.gross_stall_ms:  # A stall counts for no less once its cause is known.
            which = "Nearly all of that was one pause" if once else "The longest was a pause"
            evidence += f" {which}, of {worst.max():,.0f} ms in step {longest:,}."
            tolerance = 0 if worst.max() > self.gross_stall_ms else NEVER_HEALTHY
        return Cost(cause, float(worst.mean()), evidence, rank, steps, tolerance=tolerance)

    def _of_timed_steps(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(-1, len(self.ranks)).compress(self._timed, axis=0)
