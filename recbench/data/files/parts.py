"""The files of a data set as one table, in which the keys of their Hive partitions are columns too."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from recbench.data.files.columns import listed, plain_name
from recbench.data.files.source import DataFile, Source
from recbench.data.files.structured import JsonLines, Parquet, is_list, plain
from recbench.data.files.tables import Blocks, Cells, SourceTable
from recbench.errors import UsageError


@dataclass(kw_only=True)
class Parts(SourceTable):
    """Columns are matched by name. A part has to have only those that are read."""

    tables: list[SourceTable]

    @classmethod
    def of(cls, source: Source, tables: list[SourceTable]) -> Self:
        first = tables[0]
        names = _all_names([list(table.names) for table in tables])
        if isinstance(first, JsonLines):  # Writers leave out a key whose value is null.
            for table in tables:
                if lacking := [name for name in names if not _positions(table.names, name)]:
                    table.names = [*table.names, *lacking]
                    table.note(f"Its first lines lack {listed(lacking)}, which counts as missing.")
        keys = _all_names([names, *(list(_partition(table)) for table in tables)])[len(names) :]
        layout = f"{first.layout}, in {len(source.parts):,} files" if len(source.parts) > 1 else first.layout
        return cls(
            source=source,
            layout=layout,
            names=names + keys,
            header_line=first.header_line,
            tables=tables,
        )

    @property
    def header_place(self) -> str:
        return self.tables[0].header_place

    def read(self, columns: Sequence[int]) -> Blocks:
        origins = [[self._origin(table, column) for column in columns] for table in self.tables]
        kinds = [
            self._common_type(column, own) for column, own in zip(columns, zip(*origins, strict=True), strict=True)
        ]
        for table, own in zip(self.tables, origins, strict=True):
            stored = [origin for origin in own if isinstance(origin, int)] or [0]
            for block in table.read(stored):
                by_origin, rows = dict(zip(stored, block, strict=True)), block[0]
                cells = (
                    by_origin[origin]
                    if isinstance(origin, int)
                    else replace(rows, values=pa.repeat(origin, len(rows.values)))
                    for origin in own
                )
                yield list(map(self._cast, cells, columns, kinds))
        self._gather_notes()

    def _origin(self, table: SourceTable, column: int) -> int | str:
        """The column's position in the part, or the value that the part's folder gives it."""
        name, partition = self.names[column], _partition(table)
        if list(table.names[: column + 1]) == self.names[: column + 1]:
            return column
        if len(found := _positions(table.names, name)) > 1:
            raise UsageError(f"{table.header_place}: several columns are named {name!r}. Rename all but one.")
        if found:
            return found[0]
        if found := _positions(list(partition), name):
            return (list(partition.values())[found[0]] or "").strip()
        raise UsageError(
            f"{table.header_place}: there is no column {name!r}, which other files of {self.source} have. "
            "Add it, or leave the file out."
        )

    def _common_type(self, column: int, origins: Sequence[int | str]) -> pa.DataType | None:
        """None if the parts agree. Numbers are widened, and whatever else differs becomes text."""
        types = {
            table.type_of(origin) if isinstance(origin, int) else pa.string(): table
            for table, origin in zip(self.tables, origins, strict=True)
            if isinstance(table, Parquet)
        }
        if len(types) < 2:
            return None
        try:
            return pa.unify_schemas([pa.schema({"": kind}) for kind in types], promote_options="permissive").types[0]
        except (pa.ArrowTypeError, pa.ArrowInvalid):
            return pa.list_(pa.string()) if any(map(is_list, types)) else pa.string()

    def _cast(self, cells: Cells, column: int, kind: pa.DataType | None) -> Cells:
        if kind is None or cells.values.type == kind:
            return cells
        is_blank = cells.values.type == pa.string() and not pc.max(pc.binary_length(cells.values)).as_py()
        try:
            return replace(
                cells, values=pa.nulls(len(cells.values), kind) if is_blank else plain(cells.values.cast(kind))
            )
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            raise UsageError(
                f"{cells.place} {cells.numbers[0]} on: {self.names[column]!r} holds {cells.values.type}, which does "
                f"not fit the {kind} that other files of {self.source} need. Give it one type in all of them."
            ) from None

    def _gather_notes(self) -> None:
        """One of each kind, however many parts have it."""
        kinds: dict[str, list[str]] = {}
        for table in self.tables:
            for note in table.notes:
                kinds.setdefault(re.sub(r"[\d,]+", "", note), []).append(f"In {table.source}: {note}")
        for first, *others in kinds.values():
            self.note(f"{first} The same holds {len(others):,} more times." if others else first)


def _partition(table: SourceTable) -> dict[str, str | None]:
    return table.source.partition if isinstance(table.source, DataFile) else {}


def _positions(names: Sequence[str], name: str) -> list[int]:
    """Of the name as it is, or else in another spelling."""
    exact = [column for column, each in enumerate(names) if each == name]
    return exact or [column for column, each in enumerate(names) if plain_name(each) == plain_name(name)]


def _all_names(headers: list[list[str]]) -> list[str]:
    names = list(headers[0])
    for header in headers[1:]:
        known = set(map(plain_name, names))
        names += [name for name in header if plain_name(name) not in known]
    return names
