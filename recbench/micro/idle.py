"""Measures how much of training the GPU is idle. A full profile slows the host enough to add idle time of its own."""

import numpy as np
from lightning.pytorch import Callback, Trainer
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from recbench.errors import UsageError, require_at_least
from recbench.records import report
from recbench.tracking import intervals

_STEPS_TO_REFILL = 2  # Starting the profiler empties the GPU's queue.
_LAST_STEPS = 2  # A pipeline fetches nothing in them.


class IdleShare(Callback):
    def __init__(self, start: int = 10) -> None:
        """Traces only the GPU, from a step to the end of the run, and reports `gpu_idle_share`. Do not time that run.

        Args:
            start: The first step that is traced.
        """
        require_at_least(0, start=start)
        self.start = start

    def on_train_start(self, trainer: Trainer, *_: object) -> None:
        self._last = int(trainer.estimated_stepping_batches) - _LAST_STEPS
        if trainer.strategy.root_device.type != "cuda" or trainer.world_size > 1:
            raise UsageError("IdleShare measures one rank on a GPU. Remove it from trainer.callbacks.")
        if self._last <= self.start + _STEPS_TO_REFILL:
            raise UsageError(f"IdleShare needs more than {self.start + _STEPS_TO_REFILL + _LAST_STEPS} steps.")

    def on_train_batch_start(self, trainer: Trainer, *_: object) -> None:
        if trainer.global_step == self.start:
            self._profiler = profile(activities=[ProfilerActivity.CUDA])
            self._profiler.start()
        elif trainer.global_step == self._last:
            self._profiler.stop()
            work = (event.time_range for event in self._profiler.events() if event.device_type == DeviceType.CUDA)
            spans = np.array(sorted((each.start, each.end) for each in work))
            spans = spans[int(len(spans) * _STEPS_TO_REFILL / (self._last - self.start)) :]
            report(gpu_idle_share=1 - intervals.length(spans) / (spans.max() - spans.min()))
