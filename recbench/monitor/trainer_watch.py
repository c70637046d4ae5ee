"""Turns a Trainer's events into steps and phases."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from recbench.monitor.profiler import TraceWindow
from recbench.monitor.recorder import StepRecorder


class StepHooks:
    """PerfCallback forwards its hooks here. For events that have no hook, this wraps the Trainer's methods."""

    def __init__(
        self, trainer: Trainer, recorder: StepRecorder, window: TraceWindow | None, resources: ExitStack
    ) -> None:
        self._trainer, self._recorder, self._window = trainer, recorder, window
        self._interrupted = True
        self._in_batch = False
        self._fetch_started = 0.0
        self._last_mark: Any = None
        self._times_own_forward: bool | None = None

        loop = trainer.fit_loop.epoch_loop
        _call_after(loop, "_on_before_fetch", self.before_fetch, resources)
        _call_after(loop, "_on_after_fetch", self.after_fetch, resources)
        # on_save_checkpoint is not called for checkpoints of the weights alone.
        _call_after(trainer, "save_checkpoint", self.interrupt, resources)
        for optimizer in trainer.optimizers:
            resources.callback(optimizer.register_step_post_hook(self.after_optimizer).remove)

    def interrupt(self) -> None:
        """The time since the last step was not training. The clocks restart when training goes on."""
        self._interrupted = not self._in_batch

    def resume(self) -> None:
        if self._interrupted:
            self._interrupted = False
            self._recorder.restart()
            self._trace_next_step()

    def batch_start(self) -> None:
        self.resume()
        self._name_phase(None if self._times_own_forward else "forward")
        self._in_batch = True
        self._last_mark = None if self._times_own_forward else self._recorder.mark()

    def before_backward(self, loss: Tensor) -> None:
        self._name_phase("backward", loss)
        if self._times_own_forward is None:
            # A pipeline fetches and copies before its forward pass, so it marks that phase itself.
            self._times_own_forward = self._recorder.has("forward_ms")
        if self._times_own_forward:
            self._last_mark = self._recorder.mark()
        else:
            self._end_phase("forward_ms")

    def after_backward(self) -> None:
        self._name_phase(None)
        self._end_phase("backward_ms")

    def before_optimizer(self) -> None:
        self._name_phase("optimizer")
        self._last_mark = self._recorder.mark()

    def batch_end(self, outputs: Any, batch: Any) -> None:
        recorder = self._recorder
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, Tensor) and loss.numel() == 1 and not recorder.has("loss"):
            accumulated = self._trainer.accumulate_grad_batches  # Lightning has divided the loss by this.
            recorder.add({"loss": loss if accumulated == 1 else loss * accumulated})
        if not recorder.has("samples") and (samples := _batch_size(batch)) is not None:
            recorder.add({"samples": samples})
        recorder.end_step()
        self._in_batch, self._last_mark = False, None
        self._trace_next_step()

    def after_optimizer(self, *_: Any) -> None:
        self._name_phase(None)
        self._end_phase("optimizer_ms")

    def _trace_next_step(self) -> None:
        if self._window:
            if self._window.prepare(self._recorder.steps, self._recorder.flush):
                self._recorder.restart()
            self._window.begin_step()

    def _name_phase(self, name: str | None, loss: Tensor | None = None) -> None:
        if self._window:
            self._window.begin_phase(name, loss)

    def _end_phase(self, column: str) -> None:
        if self._last_mark is not None:
            self._last_mark = self._recorder.end_phase(column, self._last_mark)

    def before_fetch(self) -> None:
        self.resume()
        self._name_phase(None if self._times_own_forward else "data")
        self._fetch_started = time.perf_counter()

    def after_fetch(self) -> None:
        self._recorder.add({"data_ms": (time.perf_counter() - self._fetch_started) * 1000})
        self._name_phase(None if self._times_own_forward else "copy")


def _call_after(owner: object, name: str, action: Callable[[], None], resources: ExitStack) -> None:
    method = getattr(owner, name)

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        action()
        return result

    setattr(owner, name, wrapped)
    resources.callback(delattr, owner, name)


def _batch_size(batch: Any) -> int | None:
    """The first dimension of the batch's tensors, if they all agree."""
    parts = batch.values() if isinstance(batch, dict) else batch if isinstance(batch, list | tuple) else [batch]
    sizes = {part.shape[0] for part in parts if isinstance(part, Tensor) and part.ndim}
    return sizes.pop() if len(sizes) == 1 else None
