"""The base class of the benchmarks of parts, and the data of those that make their own inputs."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

from lightning.pytorch import LightningModule

from recbench.data import Batch, RecData, Schema, Split
from recbench.errors import UsageError, require_at_least
from recbench.micro.timer import synchronize, time_ms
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
    """Each step calls `prepare`, which does not count in the step's time, and then `measure`."""

    data_class: ClassVar[type[RecData]] = Steps
    distributed: ClassVar[bool] = False
    """Whether it times the ranks of a process group, or one device."""

    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False

    def prepare(self, step: int) -> Metrics | None:
        """Checks the results, and takes any separate times. If it returns None, the step is not started again."""
        return None

    @abstractmethod
    def measure(self, prepared: Metrics) -> Metrics: ...

    def workload(self) -> dict[str, Any]:
        """The work, as far as the data does not describe it. Only variants with the same are set against each other."""
        return {}

    def setup(self, stage: str) -> None:
        name, data, ranks = type(self).__name__, self.data_class, self.trainer.world_size
        if self.distributed and not isinstance(self.trainer.strategy, RankStrategy):
            raise UsageError(
                f"{name} needs a process group. Set trainer.strategy to recbench.training.strategy.RankStrategy."
            )
        if stage != "fit" or not isinstance(getattr(self.trainer, "datamodule", None), data):
            raise UsageError(f"{name} only fits, with the data {data.__module__}.{data.__name__}.")
        if not self.distributed and ranks > 1:
            raise UsageError(f"{name} times one device. Set trainer.devices to 1.")
        if self.distributed and ranks == 1:
            warnings.warn("One rank has no other to send to. Use more GPUs, or --size small.", stacklevel=1)

    def configure_optimizers(self) -> None:
        pass

    def run_artifacts(self) -> dict[str, Any]:
        return {"benchmark": {"workload": workload}} if (workload := self.workload()) else {}

    def training_step(self, _: Any, batch_idx: int) -> None:
        prepared = self.prepare(batch_idx)
        if prepared is None:
            report(**self.measure({}))
        else:
            self.barrier()
            restart_step()
            report(**prepared | self.measure(prepared))

    def barrier(self) -> None:
        """Waits for this rank's device, and then for the other ranks."""
        synchronize(self.device)
        self.trainer.strategy.barrier()

    def mean_ms(self, action: Callable[[], object], iterations: int) -> float:
        """Of calls in a row, which all ranks start together."""
        self.barrier()
        return time_ms(action, iterations, self.device)
