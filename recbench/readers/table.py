"""What every layout is read as: named columns, whose rows come in blocks and know their place in the file."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from recbench.errors import UsageError
from recbench.readers.source import Source

_CHARACTERS_QUOTED = 60
_BLOCKS_READ_AHEAD = 24


@dataclass(frozen=True)
class Cells:
    """One column of a block of rows."""

    values: pa.Array
    numbers: np.ndarray
    """Each value's line, or its row in a file that has no lines."""
    place: str
    """What goes before such a number in a message: `log.csv, line`."""

    def refuse_first(self, is_bad: np.ndarray | pa.Array, what: str, problem: str) -> None:
        if (is_bad := np.asarray(is_bad)).any():
            row = int(is_bad.argmax())
            raise UsageError(f"{self.place} {self.numbers[row]}: {what} {quoted(self.values[row].as_py())} {problem}.")


@dataclass(kw_only=True)
class Table(ABC):
    source: Source
    layout: str
    """In words."""
    names: Sequence[str]
    header_line: int | None = None
    has_times: bool = True
    """False if the layout has no place for them, and the file's order stands in."""
    notes: list[str] = field(default_factory=list)
    """What the user is to be warned of. Reading adds to it."""

    @property
    def header_place(self) -> str:
        return f"{self.source}, line {self.header_line}" if self.header_line else str(self.source)

    @abstractmethod
    def read(self, columns: Sequence[int]) -> Iterator[list[Cells]]:
        """These columns of every row that is not blank, in blocks that are not empty. Text is trimmed."""

    def read_ahead(self, columns: Sequence[int]) -> Iterator[list[Cells]]:
        """The same, parsed on a second thread while the caller converts. Errors still come in the file's order."""
        blocks, thread = self.read(columns), ThreadPoolExecutor(1)
        try:
            coming = deque(thread.submit(next, blocks, None) for _ in range(_BLOCKS_READ_AHEAD))
            while block := coming.popleft().result():
                coming.append(thread.submit(next, blocks, None))
                yield block
        finally:
            thread.shutdown(cancel_futures=True)

    def no_rows(self) -> UsageError:
        return UsageError(f"{self.source} has a header but no rows.")


def quoted(value: object) -> str:
    """A value from the file, fit for a message."""
    text = "" if value is None else str(value)
    return repr(text if len(text) <= _CHARACTERS_QUOTED else text[:_CHARACTERS_QUOTED] + "...")
