"""Mistakes that slow training, as callbacks for the `regressions` experiment. They really make them."""

import ctypes
import gc
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from recbench.errors import UsageError, require_at_least

_MIB = 2**20


class _OnGpu(Callback):
    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        if trainer.strategy.root_device.type != "cuda":
            raise UsageError(f"{type(self).__name__} needs a GPU.")


class DriverWorkspace(_OnGpu):
    def __init__(self, mib: int = 1024) -> None:
        """Takes a workspace from the driver in every step, as a library with no allocator of its own might."""
        require_at_least(1, mib=mib)
        self.bytes = mib * _MIB

    def on_after_backward(self, trainer: Trainer, module: LightningModule) -> None:
        runtime = ctypes.CDLL(f"libcudart.so.{str(torch.version.cuda).partition('.')[0]}")
        workspace = ctypes.c_void_p()
        torch.cuda.check_error(runtime.cudaMalloc(ctypes.byref(workspace), ctypes.c_size_t(self.bytes)))
        torch.cuda.check_error(runtime.cudaFree(workspace))


class GrowingBuffer(_OnGpu):
    def __init__(self, share: float = 0.2) -> None:
        """Asks for a little more than last time in every step, so that no cached block ever fits.

        Args:
            share: The buffer's size, as a share of the GPU's memory.
        """
        self.share = share

    def on_after_backward(self, trainer: Trainer, module: LightningModule) -> None:
        size = int(self.share * torch.cuda.get_device_properties(module.device).total_memory)
        torch.empty(size + trainer.global_step * 2 * _MIB, dtype=torch.uint8, device=module.device)


class GradientNorms(_OnGpu):
    """Reads each gradient's norm on the host, as for a log."""

    def on_after_backward(self, trainer: Trainer, module: LightningModule) -> None:
        self.norms = [each.grad.norm().item() for each in module.parameters() if each.grad is not None]


class SortedGradients(Callback):
    def __init__(self, copies: int = 1) -> None:
        """Sorts all the gradients to find their median. It never waits for the result.

        Args:
            copies: How many times over.
        """
        require_at_least(1, copies=copies)
        self.copies = copies

    def on_after_backward(self, trainer: Trainer, module: LightningModule) -> None:
        gradients = [each.grad.flatten() for each in module.parameters() if each.grad is not None]
        ordered = torch.cat(gradients * self.copies).sort().values
        self.median = ordered[len(ordered) // 2]


class _GrowingWindow(Callback):
    def __init__(self, every: int = 10) -> None:
        """Averages over a window that grows, with code that is compiled for one size.

        Args:
            every: The steps between two sizes.
        """
        require_at_least(1, every=every)
        self.every = every

    def window(self, trainer: Trainer, module: LightningModule) -> Tensor:
        return torch.ones(2 + trainer.global_step // self.every, device=module.device)


class CompiledWindow(_GrowingWindow):
    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.average = torch.compile(lambda window: window.mean(), dynamic=False, backend="aot_eager")

    def on_after_backward(self, trainer: Trainer, module: LightningModule) -> None:
        with torch._dynamo.config.patch(recompile_limit=256):
            self.average(self.window(trainer, module))


class TritonWindow(_GrowingWindow, _OnGpu):
    def on_after_backward(self, trainer: Trainer, module: LightningModule) -> None:
        from recbench.training.fault_kernel import average_in_place

        window = self.window(trainer, module)
        average_in_place[(1,)](window, len(window))


class CollectByHand(Callback):
    def __init__(self, every: int = 1) -> None:
        """Collects all garbage by hand, in the hope of saving memory.

        Args:
            every: The steps between two collections.
        """
        require_at_least(1, every=every)
        self.every = every

    def on_after_backward(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.global_step % self.every == 0:
            gc.collect()


class KeptOutputs(Callback):
    def __init__(self, mib: int = 4) -> None:
        """Keeps a tensor from every step, for a plot that is never drawn."""
        require_at_least(1, mib=mib)
        self.bytes = mib * _MIB
        self.kept: list[Tensor] = []

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        self.kept.append(torch.ones(self.bytes, dtype=torch.uint8, device=module.device))
