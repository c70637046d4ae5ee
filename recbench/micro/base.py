"""What the benchmarks that sweep within a run share, on one rank or several."""

import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule

from recbench.data import Batch, RecData, Schema, Split
from recbench.errors import UsageError, require_at_least
from recbench.records import report, restart_step
from recbench.training.strategy import RankStrategy

Metrics = dict[str, float]


class Steps(RecData):
    def __init__(self, steps: int = 10) -> None:
        """The data of a benchmark that makes its own.

        Args:
            steps: How often it is measured, warm-up included.
        """
        require_at_least(1, steps=steps)
        super().__init__(batch_size=1)
        self.steps = steps

    def describe(self) -> Schema:
        return Schema(())

    def batch_count(self, split: Split) -> int:
        return self.steps if split == "train" else 0

    def batch(self, split: Split, epoch: int, index: int) -> Batch:
        return Batch(ids=None)


class Benchmark(LightningModule, ABC):
    """A step is `measure` alone. The clocks start after `prepare`."""

    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False

    @abstractmethod
    def prepare(self, step: int) -> Metrics:
        """Checks the results, and takes any times that are not to count as the step's."""

    @abstractmethod
    def measure(self, prepared: Metrics) -> Metrics: ...

    @abstractmethod
    def workload(self) -> dict[str, Any]:
        """Variants are set against each other only if this is the same."""

    def setup(self, stage: str) -> None:
        if stage != "fit" or not isinstance(getattr(self.trainer, "datamodule", None), Steps):
            raise UsageError(f"{type(self).__name__} only fits, with the data recbench.micro.ranks.Steps.")

    def configure_optimizers(self) -> None:
        pass

    def run_artifacts(self) -> dict[str, Any]:
        return {"benchmark": {"workload": self.workload()}}

    def training_step(self, _: Batch, batch_idx: int) -> None:
        prepared = self.prepare(batch_idx)
        self.barrier()
        restart_step()
        report(**prepared | self.measure(prepared))

    def barrier(self) -> None:
        self.now()
        self.trainer.strategy.barrier()

    def now(self) -> float:
        """In milliseconds, once the device has done all that it was given."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter() * 1000


class RankBenchmark(Benchmark):
    """Its clocks start on all ranks together."""

    def setup(self, stage: str) -> None:
        if not isinstance(self.trainer.strategy, RankStrategy):
            raise UsageError(
                f"{type(self).__name__} needs a process group. "
                "Set trainer.strategy to recbench.parallel.launch.RankStrategy."
            )
        super().setup(stage)
        if self.trainer.world_size == 1:
            warnings.warn("One rank has no other to send to. Use more GPUs, or --size small.", stacklevel=1)

    def mean_ms(self, action: Callable[[], object], iterations: int) -> float:
        self.barrier()
        started = self.now()
        for _ in range(iterations):
            action()
        return (self.now() - started) / iterations
