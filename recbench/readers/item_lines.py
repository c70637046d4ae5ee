"""A line for each user: the user's id, and then the items, oldest first."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recbench.readers.table import Cells, Table
from recbench.readers.text import Block, blocks

SEPARATORS = ',;|"[]'  # Besides white space.
_AS_SPACES = bytes.maketrans(SEPARATORS.encode(), b" " * len(SEPARATORS))


@dataclass(kw_only=True)
class ItemLines(Table):
    layout: str = "a line of items for each user"
    names: Sequence[str] = ("user", "item")
    has_times: bool = False
    first_line: int
    numbered: bool
    """Whether ids are whole numbers. Nothing else can tell a line of words from a user's history."""

    def read(self, columns: Sequence[int]) -> Iterator[list[Cells]]:
        place = f"{self.source}, line"
        users, lines, item_counts = [], [], []
        for block in blocks(self.source, self.first_line):
            texts = pc.ascii_trim_whitespace(
                Block(block.data.translate(_AS_SPACES), block.offsets, block.numbers).lines
            )
            is_filled = np.asarray(pc.binary_length(texts)) > 0
            words, numbers = pc.ascii_split_whitespace(texts.filter(is_filled)), block.numbers[is_filled]
            ids = Cells(words.values, np.repeat(numbers, words.value_lengths()), place)
            if self.numbered:
                is_word = pc.invert(pc.ascii_is_decimal(ids.values))
                ids.refuse_first(is_word, "the id", "is not a whole number, as the others are. Mend or remove it")

            starts, counts = np.asarray(words.offsets)[:-1], np.asarray(words.value_lengths()) - 1
            users.append(ids.values.take(starts))
            lines.append(numbers)
            item_counts.append(counts)
            positions = np.repeat(starts, counts), np.delete(np.arange(len(ids.values)), starts)
            if counts.any():
                yield [Cells(ids.values.take(positions[each]), ids.numbers[positions[each]], place) for each in columns]
        if not users:
            raise self.no_rows()
        self._check_users(Cells(pa.concat_arrays(users), np.concatenate(lines), place), np.concatenate(item_counts))

    def _check_users(self, users: Cells, item_counts: np.ndarray) -> None:
        is_repeat = np.asarray(users.values.dictionary_encode().indices) != np.arange(len(item_counts))
        users.refuse_first(
            is_repeat, "the user", "has a line already. Join the two, or add a header if these lines are a table's rows"
        )
        if len(idle := users.numbers[item_counts == 0]):
            self.notes.append(f"{len(idle):,} users have no items and are left out, first on line {idle[0]}.")
