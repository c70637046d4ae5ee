"""Which raw id each row of a table stands for. A checkpoint carries it, so that an id means the same in every file."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

UNKNOWN = -1
"""The number of an id for which the model has no row."""

_CONTENTS = "contents.json"


@dataclass(frozen=True)
class Vocabulary:
    ids: Mapping[str, pa.Array]
    """Each feature's raw ids as text, in the order of their numbers. A null stands for a missing value."""
    columns: Mapping[str, list[str]]
    """By role, the columns whose order the dense weights depend on."""
    max_ids: int | None = None
    """The numbers are folded into this many rows."""
    reading: Mapping[str, Any] = field(default_factory=dict)
    """How else cells became the model's inputs. Any other file has to be read so too."""

    def save(self, folder: Path) -> None:
        folder.mkdir()
        for place, ids in enumerate(self.ids.values()):
            table, path = pa.table({"id": ids}), folder / f"{place}.parquet"
            pq.write_table(table, path, use_dictionary=False, write_statistics=False, write_page_checksum=True)
        contents = {
            "features": list(self.ids),
            "columns": self.columns,
            "max_ids": self.max_ids,
            "reading": self.reading,
        }
        (folder / _CONTENTS).write_text(json.dumps(contents))

    @classmethod
    def load(cls, folder: Path) -> Self:
        contents, ids = json.loads((folder / _CONTENTS).read_text()), {}
        for place, feature in enumerate(contents["features"]):
            with pq.ParquetFile(folder / f"{place}.parquet", page_checksum_verification=True) as file:
                ids[feature] = file.read()["id"].combine_chunks()
        return cls(ids, contents["columns"], contents["max_ids"], contents["reading"])


def extended(known: pa.Array, found: pa.Array, most: int | None) -> tuple[pa.Array, np.ndarray | None]:
    """The known ids and then the new ones, up to `most`; and each found id's number, or None if that is its place."""
    if not len(known) and (most is None or len(found) <= most):
        return found, None
    if known[: len(found)].equals(found):
        return known, None
    numbers = pc.index_in(found, known).fill_null(UNKNOWN).to_numpy().copy()
    new = np.flatnonzero(numbers == UNKNOWN)[: None if most is None else max(most - len(known), 0)]
    numbers[new] = len(known) + np.arange(len(new))
    return pa.concat_arrays([known, found.take(new)]), numbers


def for_output(ids: pa.Array) -> pa.Array:
    """As integers if all are plainly such, so that they can be joined with the user's own."""
    with suppress(pa.ArrowInvalid):
        if (integers := ids.cast(pa.int64())).cast(ids.type).equals(ids):
            return integers
    return ids
