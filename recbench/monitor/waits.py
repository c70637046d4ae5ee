"""Finds the moments when the compute waits for a collective, and runs each inside a context manager.

On a GPU, `comm_wait_ms` is the time between two marks on the compute stream. So it has the stream's own wait, and of
the host's wait only the part for which the stream has run dry.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import Variable

from recbench.monitor.wrapping import wrapping
from recbench.records import phase

Watch = Callable[[], AbstractContextManager[Any]]

_as_column: Watch = partial(phase, "comm_wait_ms")
# The methods of a process group. torch 2.13 has renamed some, and each version has only its own.
_COLLECTIVES = (
    *("allreduce", "allreduce_coalesced", "reduce", "broadcast", "gather", "scatter", "barrier"),
    *("allgather", "allgather_coalesced", "allgather_into_tensor_coalesced", "_allgather_base"),
    *("reduce_scatter", "reduce_scatter_tensor_coalesced", "_reduce_scatter_base", "alltoall", "alltoall_base"),
    *("all_gather_single", "all_gather_single_coalesced", "all_to_all_single"),
    *("reduce_scatter_single", "reduce_scatter_single_coalesced"),
)
# Where TorchRec's host waits to learn the sizes of what the other ranks have sent.
_TORCHRECS_WAITS = ("SplitsAllToAllAwaitable", "KJTAllToAllTensorsAwaitable")


class _Waits:
    """Those of the thread that makes it. Another's, such as the balancer's, do not hold the compute up."""

    def __init__(self) -> None:
        self.watches: list[Watch] = []
        self.wrappers = wrappers = ExitStack()
        self._thread, self._waiting, self._blind = threading.get_ident(), False, False
        wrappers.enter_context(wrapping(dist.Work, "wait", self._wait))
        if torch.cuda.is_initialized() and "nccl" in dist.get_backend_config():
            self._stream = torch.cuda.current_stream()
            for name in vars(dist.ProcessGroup).keys() & _COLLECTIVES:
                wrappers.enter_context(wrapping(dist.ProcessGroup, name, self._collective))
            if torchrec := sys.modules.get("torchrec.distributed.dist_data"):
                for name in _TORCHRECS_WAITS:
                    wrappers.enter_context(wrapping(getattr(torchrec, name), "_wait_impl", self._wait))

    @contextmanager
    def watched(self) -> Iterator[None]:
        """A wait within a wait counts once."""
        if self._waiting or self._blind:
            yield
            return
        with ExitStack() as watching:
            for watch in self.watches:
                watching.enter_context(watch())
            self._waiting = True
            try:
                yield
            finally:
                self._waiting = False

    def _wait(self, wait: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._holds_up_the_compute():
            return wait(*args, **kwargs)
        with self.watched():
            return wait(*args, **kwargs)

    def _collective(self, start: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """NCCL runs a blocking one on the current stream, and returns no Work to wait for."""
        if getattr(kwargs.get("opts", args[-1]), "asyncOp", True) or not self._holds_up_the_compute():
            return start(*args, **kwargs)
        # As under FSDP, whose compute then waits for that stream, unseen. A part of the waiting would pass for all.
        self._blind |= torch.cuda.current_stream() != self._stream
        return self._wait(start, *args, **kwargs)

    def _holds_up_the_compute(self) -> bool:
        """A GPU's backward pass runs on a thread of autograd's."""
        return threading.get_ident() == self._thread or torch._C._current_graph_task_id() != -1


_waits: _Waits | None = None


@contextmanager
def timing_collective_waits(watch: Watch = _as_column) -> Iterator[None]:
    """Times every wait made from Python."""
    global _waits
    _waits = waits = _waits or _Waits()
    waits.watches.append(watch)
    try:
        yield
    finally:
        waits.watches.remove(watch)  # A trace's need not end before the run's.
        if not waits.watches:
            _waits = None
            waits.wrappers.close()


@contextmanager
def timing_gradient_wait(loss: Tensor) -> Iterator[None]:
    """Around `loss.backward()`, while waits are timed: adds DDP's wait for its all-reduces, which happens in C++.

    DDP waits in a callback that autograd runs after the last gradient. Ours is queued before it.
    """
    with ExitStack() as waiting:
        if (waits := _waits) and loss.grad_fn:

            def start_waiting() -> None:
                waiting.enter_context(waits.watched())

            loss.register_hook(lambda _: Variable._execution_engine.queue_callback(start_waiting))
        yield
