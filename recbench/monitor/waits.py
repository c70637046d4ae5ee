"""Finds the moments when the compute waits for a collective, and runs each inside a context manager."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.autograd import Variable

from recbench.records import phase

Watch = Callable[[], AbstractContextManager[Any]]

_as_column: Watch = partial(phase, "comm_wait_ms")


@contextmanager
def timing_collective_waits(watch: Watch = _as_column) -> Iterator[None]:
    """Times every wait made from Python. TorchRec's are spread over many classes, but all end in this method."""
    wait, training_thread = dist.Work.wait, threading.get_ident()

    def timed_wait(*args: Any, **kwargs: Any) -> bool:
        # Another thread's wait, such as the balancer's, does not hold the compute up.
        with watch() if threading.get_ident() == training_thread else nullcontext():
            return wait(*args, **kwargs)

    dist.Work.wait = timed_wait  # type: ignore[method-assign]
    try:
        yield
    finally:
        dist.Work.wait = wait  # type: ignore[method-assign]


@contextmanager
def timing_gradient_wait(loss: Tensor, watch: Watch = _as_column) -> Iterator[None]:
    """Around `loss.backward()`: times DDP's wait for its all-reduces, which happens in C++.

    DDP waits in a callback that autograd runs after the last gradient. Ours is queued before it.
    """
    with ExitStack() as waiting:

        def start_waiting() -> None:
            waiting.enter_context(watch())

        loss.register_hook(lambda _: Variable._execution_engine.queue_callback(start_waiting))
        yield
