"""Finds the moments when the compute waits for a collective, and runs each inside a context manager."""

import threading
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
_wait = dist.Work.wait
_watches: list[tuple[int, Watch]] = []


@contextmanager
def timing_collective_waits(watch: Watch = _as_column) -> Iterator[None]:
    """Times every wait made from Python. TorchRec's are spread over many classes, but all end in this method."""
    _watches.append(entry := (threading.get_ident(), watch))
    dist.Work.wait = _timed_wait  # type: ignore[method-assign]
    try:
        yield
    finally:
        _watches.remove(entry)  # A trace's need not end before the run's.
        if not _watches:
            dist.Work.wait = _wait  # type: ignore[method-assign]


def _timed_wait(*args: Any, **kwargs: Any) -> bool:
    with ExitStack() as watching:
        for thread, watch in _watches:
            if thread == threading.get_ident():  # Another's wait, such as the balancer's, does not hold the compute up.
                watching.enter_context(watch())
        return _wait(*args, **kwargs)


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
