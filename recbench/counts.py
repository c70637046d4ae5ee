"""How a kernel tells a profile what it does: its kind, its FLOPs and bytes, and the tables that it works on.

Outside traced steps nothing is counted, and a mark costs one call.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, Protocol

LOOKUP, UPDATE, MAPPING = "lookup", "update", "mapping ids to rows"
FP8 = "float8_e4m3fn"
"""The dtype of any product in FP8, as its formats have one rate."""


class Count(NamedTuple):
    """The least work that gives a block's result. Each input is read once, and each output is written once."""

    bytes: float = 0
    flops: float = 0
    """Of matrix products."""
    dtype: str = ""
    """Of those products, such as `bfloat16`."""
    bus_bytes: float = 0
    """Between the host and the device."""


class TableGroup(Protocol):
    """Embedding tables that share their kernels."""

    @property
    def table_names(self) -> Sequence[str]: ...

    def table_memory(self) -> Iterator[tuple[Any, float]]:
        """Each tensor that the tables hold, with the share of it that is optimizer state."""


Counter = Callable[[str, Callable[[], Count] | None, int | None, TableGroup | None], AbstractContextManager[Any]]

_UNCOUNTED = nullcontext()
_counter: Counter | None = None


@contextmanager
def counting(counter: Counter) -> Iterator[None]:
    global _counter
    previous, _counter = _counter, counter
    try:
        yield
    finally:
        _counter = previous


def counted(
    kind: str, count: Callable[[], Count] | None = None, ids: int | None = None, tables: TableGroup | None = None
) -> AbstractContextManager[Any]:
    """Gives the kernels of a block a line of their own in the breakdown.

    Args:
        kind: The line's name within its module or table, such as `attention`.
        count: It is called in traced steps only, and must not wait for the device.
        ids: How many the block takes, if `count` has to wait for the device, as to count distinct rows. It is then
            called only in the step before the traced ones, which are given the same count for each id.
        tables: Those that the line belongs to, in place of its module.
    """
    return _counter(kind, count, ids, tables) if _counter else _UNCOUNTED
