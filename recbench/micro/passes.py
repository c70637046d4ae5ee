"""The forward and backward passes of one operation: how long they take, and how much memory the first keeps."""

import gc
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from recbench.micro.timer import Timer, time_ms

_MOST_ITERATIONS = 50
_LONGEST_HEAD_START_MS = 50
_CYCLES_PER_MS = 2_000_000


@dataclass(frozen=True)
class Passes:
    forward: Callable[[], Tensor]
    inputs: Sequence[Tensor]
    """What the backward pass gives gradients to."""
    d_out: Tensor

    def backward(self, out: Tensor) -> None:
        with torch.autograd.set_multithreading_enabled(False):  # As in training.
            torch.autograd.grad(out, self.inputs, self.d_out)

    def run(self) -> None:
        self.backward(self.forward())

    def time(self, iterations: int, least_ms: float) -> dict[str, float]:
        """The means of iterations in a row, after one of warm-up. There are more if they would not last `least_ms`."""
        device = self.d_out.device
        warm_up = Timer(device)
        launch_ms = time_ms(self.run)  # The host's time alone.
        iterations = max(iterations, min(math.ceil(least_ms / warm_up.elapsed_ms()), _MOST_ITERATIONS))

        if self.d_out.is_cuda:  # It spins while the host queues the work, or short kernels would be timed by launches.
            torch.cuda._sleep(int(min(1.5 * iterations * launch_ms, _LONGEST_HEAD_START_MS) * _CYCLES_PER_MS))
        timer = Timer(device, on_stream=True)
        for _ in range(iterations):
            out = self.forward()
            timer.lap("forward_ms")
            self.backward(out)
            del out
            timer.lap("backward_ms")
        means = timer.means()
        return means | {"both_ms": sum(means.values())}

    def kept_bytes(self) -> int:
        """What the forward pass allocates and still holds at its end, with its output."""
        if self.d_out.is_cuda:
            gc.collect(1)  # Or the passes before might be freed during this one.
            before = torch.cuda.memory_allocated()
            out = self.forward()
            kept = torch.cuda.memory_allocated() - before
        else:
            with _Allocations() as allocations:
                out = self.forward()
            kept = sum(size for storage, size in allocations.sizes.items() if not storage.expired())
        del out
        return kept


class _Allocations(TorchDispatchMode):
    """The storages that operators make. The CPU's allocator counts nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[StorageWeakRef, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        given = _storages((args, kwargs))
        self.sizes |= {storage: size for storage, size in _storages(result).items() if storage not in given}
        return result


def _storages(nested: Any) -> dict[StorageWeakRef, int]:
    storages = (leaf.untyped_storage() for leaf in tree_leaves(nested) if isinstance(leaf, Tensor))
    return {StorageWeakRef(storage): storage.nbytes() for storage in storages}
