"""Finds the moments when the compute waits for a collective, and runs each inside a context manager."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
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
    wait = dist.Work.wait

    def timed_wait(*args: Any, **kwargs: Any) -> bool:
        with watch():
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
