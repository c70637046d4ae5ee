"""What every layout is read as: named columns, whose rows come in blocks and know their place in the file."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from recbench.data.files.source import DataFile, Source
from recbench.errors import UsageError

_CHARACTERS_QUOTED = 60
_BLOCKS_READ_AHEAD = 24


class ColumnsError(UsageError):
    """A refusal whose message points to data.columns. `recbench describe` has flags in the place of those keys."""


@dataclass(frozen=True)
class Cells:
    """One column of a block of rows."""

    values: pa.Array
    """Of a plain type, or a ListArray of one. Text is trimmed, and empty where it is missing."""
    numbers: np.ndarray
    """Each value's line, or its row in a file that has no lines."""
    place: str
    """What goes before such a number in a message: `log.csv, line`."""

    def refuse_first(
        self, is_bad: np.ndarray | pa.Array, what: str, problem: str, error: type[UsageError] = UsageError
    ) -> None:
        if (is_bad := np.asarray(is_bad)).any():
            row = int(is_bad.argmax())
            raise error(f"{self.place} {self.numbers[row]}: {what} {quoted(self.values[row].as_py())} {problem}.")


Blocks = Generator[list[Cells], None, None]


@dataclass(kw_only=True)
class SourceTable(ABC):
    source: Source | DataFile
    layout: str
    """In words."""
    names: Sequence[str]
    header_line: int | None = None
    is_empty: bool = False
    """True if it is known to have no rows."""
    notes: list[str] = field(default_factory=list)
    """What the user is to be warned of. Reading adds to it."""

    @property
    def header_place(self) -> str:
        return f"{self.source}, line {self.header_line}" if self.header_line else str(self.source)

    @abstractmethod
    def read(self, columns: Sequence[int]) -> Blocks:
        """These columns of every row that is not blank, in blocks that are not empty."""

    def first_block(self, columns: Sequence[int]) -> list[Cells]:
        """Empty if there are no rows."""
        with closing(self.read(columns)) as blocks:
            return next(blocks, [])

    def read_ahead(self, columns: Sequence[int]) -> Iterator[list[Cells]]:
        """The same, parsed on a second thread while the caller converts. Errors still come in the file's order."""
        parsed, thread = self.read(columns), ThreadPoolExecutor(1)
        try:
            coming = deque(thread.submit(next, parsed, None) for _ in range(_BLOCKS_READ_AHEAD))
            while block := coming.popleft().result():
                coming.append(thread.submit(next, parsed, None))
                yield block
        finally:
            thread.shutdown(cancel_futures=True)
            parsed.close()

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def no_rows(self) -> UsageError:
        return UsageError(f"{self.source} has a header but no rows.")


def quoted(value: object) -> str:
    """A value from the file, fit for a message."""
    text = "" if value is None else str(value)
    return repr(text if len(text) <= _CHARACTERS_QUOTED else text[:_CHARACTERS_QUOTED] + "...")
