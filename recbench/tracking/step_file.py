"""One rank's step rows, in an append-only file that costs one small write a step.

The file is a series of entries, each starting with a little-endian int32. A negative one, -n, is followed by
n bytes of JSON: the column names of the next layout. Any other is a layout's number, followed by one
float64 for each of its columns. An entry cut short, as by a kill, is ignored, and so is all from a damaged one on.
"""

import json
import struct
from pathlib import Path

from recbench.records import StepRow
from recbench.tracking.disk import explaining_full_disk

_TAG = struct.Struct("<i")
_MOST_LAYOUT_BYTES = 2**24


def _row_format(columns: int) -> struct.Struct:
    return struct.Struct(f"<i{columns}d")


class StepWriter:
    def __init__(self, path: Path) -> None:
        self._path = path
        with explaining_full_disk(path):
            self._file = path.open("xb")
        self._layouts: dict[tuple[str, ...], tuple[int, struct.Struct]] = {}

    def write(self, row: StepRow) -> None:
        try:
            self._write(row)
        except OSError:
            with explaining_full_disk(self._path):  # Only now, as entering it would cost every step time.
                raise

    def close(self) -> None:
        with explaining_full_disk(self._path):
            self._file.close()

    def _write(self, row: StepRow) -> None:
        columns = tuple(row)
        if columns not in self._layouts:
            names = json.dumps(columns).encode()
            self._file.write(_TAG.pack(-len(names)) + names)
            self._layouts[columns] = len(self._layouts), _row_format(len(columns))
        number, row_format = self._layouts[columns]
        self._file.write(row_format.pack(number, *row.values()))
        self._file.flush()


class StepReader:
    """Follows a file that may still be growing, or may not exist yet."""

    def __init__(self, path: Path) -> None:
        self.damaged = False
        self._path = path
        self._position = 0
        self._layouts: list[tuple[list[str], struct.Struct]] = []

    def read_new(self) -> list[StepRow]:
        if not self._path.exists():
            return []
        with self._path.open("rb") as file:
            file.seek(self._position)
            data = file.read()
        rows: list[StepRow] = []
        try:
            self._parse(data, rows)
        except (IndexError, ValueError, TypeError):
            self.damaged = True
        return rows

    def _parse(self, data: bytes, rows: list[StepRow]) -> None:
        at = 0
        while at + _TAG.size <= len(data):
            (tag,) = _TAG.unpack_from(data, at)
            if -tag > _MOST_LAYOUT_BYTES:
                raise ValueError("No layout is that long.")
            end = at + (_TAG.size - tag if tag < 0 else self._layouts[tag][1].size)
            if end > len(data):
                return
            if tag < 0:
                columns = json.loads(data[at + _TAG.size : end])
                self._layouts.append((columns, _row_format(len(columns))))
            else:
                columns, row_format = self._layouts[tag]
                rows.append(dict(zip(columns, row_format.unpack_from(data, at)[1:], strict=True)))
            self._position += end - at
            at = end
