"""A run's timed rows as arrays of steps by ranks."""

import numpy as np

from recbench.tracking.run import Run

_LEAST_REFERENCE_STEPS = 3
_PHASES = ("forward_ms", "backward_ms", "optimizer_ms")


class Grid:
    def __init__(self, run: Run) -> None:
        assert run.rows is not None
        self.ranks, self.steps = run.ranks, run.timed_steps.index.to_numpy()
        self._rows, self._timed = run.rows, np.isin(run.steps.index, self.steps, kind="table")
        self.on_gpu = "gpu_ms" in self
        self.step_ms = self["step_ms"].max(axis=1)
        self.work = next((self[column].max(axis=1) for column in ("flops", "tokens") if column in self), None)

    def __contains__(self, column: str) -> bool:
        return column in self._rows and bool(self._rows[column].notna().any())

    def __getitem__(self, column: str) -> np.ndarray:
        """[steps, ranks], with 0 for what was not measured."""
        if column not in self._rows:
            return np.zeros((len(self.steps), len(self.ranks)))
        values = self._rows[column].to_numpy(float, na_value=0)
        return values.reshape(-1, len(self.ranks)).compress(self._timed, axis=0)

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
            slope = np.cov(work, times[reference])[0, 1] / work.var(ddof=1)
            times = times - max(slope, 0) * self.work
        return times - np.median(times[reference])
