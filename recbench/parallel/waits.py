"""Measures `comm_wait_ms`: how long the compute waits for collectives."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.autograd import Variable

from recbench.records import phase


@contextmanager
def timing_collective_waits() -> Iterator[None]:
    """Times every wait made from Python. TorchRec's are spread over many classes, but all end in this method."""
    wait = dist.Work.wait

    def timed_wait(*args: Any, **kwargs: Any) -> bool:
        with phase("comm_wait_ms"):
            return wait(*args, **kwargs)

    dist.Work.wait = timed_wait  # type: ignore[method-assign]
    try:
        yield
    finally:
        dist.Work.wait = wait  # type: ignore[method-assign]


@contextmanager
def timing_gradient_wait(loss: Tensor) -> Iterator[None]:
    """Around `loss.backward()`: times DDP's wait for its all-reduces, which happens in C++.

    DDP waits in a callback that autograd runs after the last gradient. Ours is queued before it.
    """
    with ExitStack() as waiting:

        def start_waiting() -> None:
            waiting.enter_context(phase("comm_wait_ms"))

        loss.register_hook(lambda _: Variable._execution_engine.queue_callback(start_waiting))
        yield
