"""The Lightning strategy that starts ranks and joins them in a process group, and leaves the model as it is."""

import os
from datetime import timedelta
from typing import Literal

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn

from recbench.errors import UsageError, require_at_least
from recbench.parallel.batch_counts import EqualBatchCounts

# The backend's own timeout comes later, as NCCL's aborts the ranks that wait, and so hides the one that hangs.
_BACKEND_MARGIN = timedelta(seconds=30)


class RankStrategy(DDPStrategy):
    strategy_name = "ranks"

    def __init__(
        self,
        process_group_backend: Literal["gloo", "nccl"] | None = None,
        timeout: timedelta = timedelta(minutes=30),
        ranks_per_gpu: int = 1,
    ) -> None:
        """Runs a module on every rank, with DDPStrategy's launcher and process group but without DDP.

        Args:
            process_group_backend: Leave it out for NCCL on GPUs, and gloo on CPUs or shared GPUs.
            timeout: How long ranks wait for one that hangs.
            ranks_per_gpu: Ranks that share each of `trainer.devices`. It is for trying a config out, not for timing it.
        """
        require_at_least(1, ranks_per_gpu=ranks_per_gpu, timeout=timeout.total_seconds())
        if ranks_per_gpu > 1 and process_group_backend == "nccl":
            raise UsageError("NCCL takes one rank a GPU. Remove process_group_backend, or ranks_per_gpu.")
        self.ranks_per_gpu = ranks_per_gpu
        self.timeout = timeout
        backend = "gloo" if ranks_per_gpu > 1 else process_group_backend
        super().__init__(process_group_backend=backend, timeout=timeout + _BACKEND_MARGIN)

    @property
    def parallel_devices(self) -> list[torch.device] | None:
        return self._parallel_devices

    @parallel_devices.setter
    def parallel_devices(self, devices: list[torch.device] | None) -> None:
        if self.ranks_per_gpu > 1 and devices and devices[0].type != "cuda":
            raise UsageError("There is no GPU to share. Remove ranks_per_gpu, and set trainer.devices to the ranks.")
        self._parallel_devices = devices and [device for device in devices for _ in range(self.ranks_per_gpu)]

    def check(self) -> None:
        """Before any rank is started."""
        if self.root_device.type == "cpu" and self.process_group_backend == "nccl":
            raise UsageError("NCCL needs GPUs. Remove trainer.strategy.process_group_backend, or set it to gloo.")

    def setup_environment(self) -> None:
        os.environ["LOCAL_WORLD_SIZE"] = str(self.num_processes)  # TorchRec's only way to know.
        super().setup_environment()

    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if self.world_size > 1 and not any(isinstance(each, EqualBatchCounts) for each in callbacks):
            callbacks.insert(0, EqualBatchCounts())
        # Lightning would tell the ranks of a SIGTERM before every step, and wait for the GPU to read the answer.
        trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = _nothing  # type: ignore[method-assign]
        self.model_to_device()
        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()

    def teardown(self) -> None:
        # Lightning would now move the model to the CPU, which shards cannot be.
        assert self.accelerator is not None
        assert self.cluster_environment is not None
        self.cluster_environment.teardown()
        self.precision_plugin.teardown()
        self.accelerator.teardown()


def _nothing() -> None:
    pass
