"""Tells a data set's format and layout from its first lines, never from its name.

`_guess` tries the layouts of text in turn. The function of each returns None if the lines are not of that layout.
"""

import re
from collections import Counter
from dataclasses import replace
from typing import Literal, get_args

from recbench.data.files.columns import (
    INTERACTION_PARTS,
    ClickColumns,
    Columns,
    InteractionColumns,
    plain_name,
)
from recbench.data.files.lists import as_events
from recbench.data.files.parts import Parts
from recbench.data.files.preview import (
    CRITEO_DENSE,
    CRITEO_FEATURES,
    DELIMITERS,
    LABEL,
    Preview,
    below_header,
    filled_cells,
    header_in,
    is_time,
    likeliest,
    title_notes,
    with_any_header,
    with_header_like,
    with_known_header,
    without_header,
)
from recbench.data.files.source import DataFile, Source
from recbench.data.files.structured import PARQUET_MAGIC, JsonLines, Parquet
from recbench.data.files.tables import ColumnsError, SourceTable, quoted
from recbench.data.files.text import ITEM_SEPARATORS, PREVIEW_LINES, Delimited, ItemLines, Line, first_lines
from recbench.data.files.values import NUMBER
from recbench.errors import UsageError, suggest

Format = Literal[
    "csv", "tsv", "tsv_unquoted", "parquet", "jsonl", "lists", "criteo", "movielens", "item_lines", "pairs"
]

_DELIMITERS_OF = {"csv": ",;", "tsv": "\t", "tsv_unquoted": "\t"}
_JSON = re.compile(r'\s*(\[\s*)?(\{\s*("[^"]*"\s*:|\}\s*$)|[{[]\s*$)')
_USER = re.compile(r"(?i:u|user)[\W_]?\d+|A[0-9A-Z]{10,20}")  # Or one of Amazon's reviewers.
_HASH = re.compile(r"(?=.*[a-f])[0-9a-f]{8}")


def recognise(source: Source, columns: Columns | None, format: Format | None = None) -> SourceTable:
    """All the files as one table. For `InteractionColumns`, it has a row for each event."""
    if format is not None and format not in get_args(Format):
        raise UsageError(f"There is no format {format!r} for data.format. {suggest(format, get_args(Format))}")
    tables = _open(source, columns, format)
    is_alone = len(source.parts) == 1 and not source.parts[0].partition
    table = tables[0] if is_alone else Parts.of(source, tables)
    table.notes[:0] = source.notes
    return as_events(table, columns, format == "lists") if isinstance(columns, InteractionColumns) else table


def _open(source: Source, columns: Columns | None, format: Format | None) -> list[SourceTable]:
    """A table for each file that has rows, or for the first if none has."""
    kinds: dict[str, DataFile] = {}
    tables: list[SourceTable] = []
    texts: list[DataFile] = []
    for file in source.parts:
        if file.starts_with(PARQUET_MAGIC):
            kinds.setdefault("Parquet", file)
            tables.append(Parquet.of(file))
        elif lines := first_lines(file, 3):
            is_json = format == "jsonl" or (format in (None, "lists") and _is_json(lines))
            kinds.setdefault("JSON" if is_json else "a table of text", file)
            if is_json:
                tables.append(JsonLines.of(file, needs_all_keys=isinstance(columns, ClickColumns)))
            else:
                texts.append(file)
    if not kinds:
        raise UsageError(f"{source} is empty: it has no header and no rows.")
    found = [f"{file} is {kind}" for kind, file in kinds.items()]
    if len(kinds) > 1:
        raise UsageError(f"{found[0]}, and {found[1]}. Give files of one format, with a glob such as '*.parquet'.")
    if format not in (None, "lists") and (format == "parquet") != ("Parquet" in kinds):
        raise UsageError(f"{found[0]}, but data.format is {format}. Change it, or leave it out.")
    tables = tables or _open_texts(texts, columns, format)
    return [table for table in tables if not table.is_empty] or tables[:1]


def _is_json(lines: list[Line]) -> bool:
    """Also if it is not JSON Lines, or has a title, so that the refusal says why."""
    return bool(_JSON.match(lines[0].text) or re.fullmatch(r'\{\s*"[^"]+"\s*:.*\}\s*', lines[-1].text))


def _open_texts(files: list[DataFile], columns: Columns | None, format: Format | None) -> list[SourceTable]:
    """One part settles the layout for all, as a few lines may look like another."""
    lengths = {}
    for index, file in enumerate(files):
        lengths[index] = len(first_lines(file))
        if lengths[index] == PREVIEW_LINES:
            break
    fullest = files[max(lengths, key=lengths.__getitem__)]
    previews = _previews(fullest, format)
    model = _guess(previews, columns) if format in (None, "lists") else _declared(previews, columns, format)
    if isinstance(model, ItemLines) and format != "item_lines":
        _refuse_ratings_beside(model, [file for file in files if file is not fullest])
    return [model if file is fullest else _like(model, _previews(file, format)) for file in files]


def _refuse_ratings_beside(model: ItemLines, files: list[DataFile]) -> None:
    """Their ratings and times would pass for items."""
    for file in files:
        preview = likeliest(_previews(file, None))
        if _are_most([row for row in _rated_rows(preview) if is_time(row[3])], preview):
            raise UsageError(
                f"{file} has a user, item, rating and time on each line, and {model.source} has {model.layout}. "
                "Give files of one layout, or set data.format to item_lines if these numbers are all items."
            )


def _previews(file: DataFile, format: Format | None) -> list[Preview]:
    lines = first_lines(file)
    return [
        Preview(file, lines, each, format != "tsv_unquoted") for each in _DELIMITERS_OF.get(format or "", DELIMITERS)
    ]


def _guess(previews: list[Preview], columns: Columns | None) -> Delimited | ItemLines:
    preview = likeliest(previews)
    if _has_positions(columns, *INTERACTION_PARTS):
        return with_any_header(preview) or _by_position(preview)
    is_placed = _has_positions(columns, "user", "item")
    table = (
        _announced_item_lines(previews)
        or with_known_header(previews, columns)
        or with_any_header(preview, needs_numbers=not isinstance(columns, ClickColumns))
        or _criteo(preview)
        or _ratings(preview, columns)
        or _pairs(preview)
        or _item_lines(preview)
        or (_by_position(preview) if is_placed else None)
    )
    if table is None:
        first = preview.lines[0]
        raise ColumnsError(
            f"{preview.source}, line {first.number}: there is no header that names the columns, and "
            f"{quoted(first.text)} does not tell what they are. Start the file with a line such as "
            "`user,item,time` or `label,I1,C1`, or give positions, as in data.columns: {user: 1, item: 2, time: 3}."
        )
    return table


def _declared(previews: list[Preview], columns: Columns | None, format: Format) -> Delimited | ItemLines:
    """The layout that the user names. Only its delimiter, and where its rows start, are left to find."""
    preview = likeliest(previews)
    if format == "item_lines":
        return _announced_item_lines([preview], is_declared=True) or _as_item_lines(preview, _comments(preview))
    if format in _DELIMITERS_OF:
        if preview.usual_width() < 2 <= likeliest(_previews(preview.source, None)).usual_width():
            raise UsageError(f"{preview.source} is not {preview.layout}, but data.format is {format}. Change it.")
        if _has_positions(columns, "user", "item"):
            return with_known_header(previews, None) or with_any_header(preview) or _by_position(preview)
        first = next(index for index, row in enumerate(preview.rows) if len(row) == preview.usual_width())
        return with_known_header(previews, columns) or below_header(preview, first)
    table = {"criteo": _as_criteo, "movielens": _as_ratings, "pairs": _as_pairs}[format](preview)
    if header := header_in(previews):
        table.first_line = header.first_line
        table.notes.append(f"Line {header.header_line} is taken for a header and skipped, as data.format is {format}.")
    return table


def _like(model: Delimited | ItemLines, previews: list[Preview]) -> SourceTable:
    """Another part of the data set that `model` is one of. Its columns may come in another order."""
    if isinstance(model, ItemLines):
        preview = previews[0]
        table = _announced_item_lines([preview], is_declared=True) or _as_item_lines(preview, _comments(preview))
        return replace(table, numbered=model.numbered, has_colon=model.has_colon)
    preview = next(each for each in previews if each.delimiter == model.delimiter)
    if not model.header_line:
        if header := header_in([preview]):
            if model.first_line == 1:
                raise UsageError(f"{header.header_place} is a header, and {model.source} has none. Give all files one.")
            return replace(
                model, source=header.source, first_line=header.first_line, is_empty=header.is_empty, notes=[]
            )
        return replace(without_header(preview, model.layout, list(filter(None, model.names))), ragged=model.ragged)
    return with_header_like(model, [preview, *previews])


def _has_positions(columns: Columns | None, *parts: str) -> bool:
    return all(type(getattr(columns, part, None)) is int for part in parts)


def _by_position(preview: Preview) -> Delimited:
    return without_header(preview, preview.layout, [f"column {n + 1}" for n in range(preview.usual_width())])


def _announced_item_lines(previews: list[Preview], is_declared: bool = False) -> ItemLines | None:
    """Under a line such as `user,items`, which names no third column. If all items are in one cell, it is a table."""
    first, *rows = previews[0].lines
    if not re.fullmatch(r"(userid|user|uid)(items|itemids|itemidlist|sequence|history)", plain_name(first.text)):
        return None
    for each in () if is_declared else previews:
        if {len(row) for row in each.rows} == {2} and any(re.search(r"['^]", cell) for _, cell in each.rows):
            return None
    return ItemLines(source=previews[0].source, first_line=first.number + 1, numbered=False, is_empty=not rows)


def _criteo(preview: Preview) -> Delimited | None:
    rows = [row for row in preview.rows if LABEL.fullmatch(row[0]) and len(row) > 1 + CRITEO_DENSE]
    if preview.delimiter == " " or not (_lacks_labels(preview) or _are_most(rows, preview)):
        return None
    table = _as_criteo(preview)
    if not _lacks_labels(preview) and (widest := max(map(len, rows))) <= len(CRITEO_FEATURES):
        table.notes.append(
            f"It is read as Criteo's, with {CRITEO_DENSE} dense columns, though its first rows have at most "
            f"{widest} of the {1 + len(CRITEO_FEATURES)} fields. Add a header if it is not."
        )
    return table


def _as_criteo(preview: Preview) -> Delimited:
    names = CRITEO_FEATURES if _lacks_labels(preview) else ["label", *CRITEO_FEATURES]
    return replace(without_header(preview, "Criteo's click log", names), ragged=True)


def _lacks_labels(preview: Preview) -> bool:
    """As in Criteo's test.txt, where the hashes start a column earlier."""
    rows = [row for row in preview.rows if CRITEO_DENSE < len(row) <= len(CRITEO_FEATURES)]
    rows = [row for row in rows if _HASH.fullmatch(row[CRITEO_DENSE]) and not _HASH.fullmatch(row[CRITEO_DENSE - 1])]
    return _are_most(rows, preview)


def _ratings(preview: Preview, columns: Columns | None) -> Delimited | None:
    """MovieLens's user, item, rating and time. Between spaces, four small numbers are a user and three items."""
    rows = _rated_rows(preview)
    if preview.delimiter == " ":
        rows = [row for row in rows if is_time(row[3])]
    if not _are_most(rows, preview):
        return None
    if _has_positions(columns, "user", "item"):
        return without_header(preview, preview.layout, ["column 1", "column 2", "rating", "time"])
    numbered = [row for row in rows if re.match(NUMBER, row[0]) and re.match(NUMBER, row[1])]
    told = [row for row in rows if _USER.fullmatch(row[0]) and not _USER.fullmatch(row[1])]
    if preview.delimiter != "::" and 2 * (len(numbered) + len(told)) < len(rows):
        raise ColumnsError(
            f"{preview.source} has no header, and either {quoted(rows[0][0])} or {quoted(rows[0][1])} could be the "
            "user. Give the positions, as in data.columns: {user: 1, item: 2, time: 4} or {user: 2, item: 1, time: 4}."
        )
    table = _as_ratings(preview)
    if len(numbered) < len(rows) or preview.delimiter in ",;|" or not all(is_time(row[3]) for row in rows):
        table.notes.append("It has no header, and is read as user, item, rating and time. Add one if it is not.")
    return table


def _rated_rows(preview: Preview) -> list[list[str]]:
    return [row for row in preview.rows if len(filled_cells(row)) == 4 and re.fullmatch(r"[0-5]([.,]\d+)?", row[2])]


def _as_ratings(preview: Preview) -> Delimited:
    layout = "MovieLens's ratings.dat" if preview.delimiter == "::" else "MovieLens's u.data"
    return without_header(preview, layout, ["user", "item", "rating", "time"])


def _pairs(preview: Preview) -> Delimited | None:
    """SASRec's layout, in which a user has a line for each item."""
    width = 3 if all(row[2:] == [""] for row in preview.rows) else 2  # A delimiter may end each line.
    rows = [row[:2] for row in preview.rows if len(row) == width]
    if preview.usual_width() != width or not preview.is_regular or len({user for user, _ in rows}) == len(rows):
        return None
    if not all(re.fullmatch(r"\S+", item) and not is_time(item) for _, item in rows[len(rows) // 2 :]):
        return None
    table = _as_pairs(preview)
    table.notes.append("It has no header, and each line is read as a user and an item, oldest first.")
    return table


def _as_pairs(preview: Preview) -> Delimited:
    return without_header(preview, "a user and an item on each line", ["user", "item"])


def _item_lines(preview: Preview) -> ItemLines | None:
    rows = [_words(line.text) for line in preview.lines]
    start = next((index for index, row in enumerate(rows) if _is_like_ids(row)), len(rows))
    if 2 * sum(map(_is_like_ids, rows[start:])) <= len(rows) - start or start > 4 * (len(rows) - start):
        start = _comments(preview)
        if not all(re.fullmatch(r"[\w:/@.=+-]*[\w=:]", word) for row in rows[start:] for word in row):
            return None  # Prose, rather than ids that are words.
    if _is_table(preview, rows[start:]):
        return None
    table = _as_item_lines(preview, start)
    if not table.numbered:
        table.notes.append("It has no header, and each line is read as a user and that user's items.")
    return table


def _as_item_lines(preview: Preview, start: int) -> ItemLines:
    texts = [line.text for line in preview.lines[start:]]
    # In `u:1 20 30` and `1 3:5 7:4`, the colons are part of the ids.
    users = [text.partition(":")[0] for text in texts if re.fullmatch(r'"?\s*[^\s:,;|]+\s*:[^:]*', text)]
    has_colon = 2 * len(set(users)) > len(texts)
    rows = [_words(text.replace(":", " ", has_colon)) for text in texts]
    ids = [word for row in rows for word in row[:1]], [word for row in rows for word in row[1:]]
    return ItemLines(
        source=preview.source,
        first_line=preview.lines[start].number,
        numbered=all(sum(map(str.isdigit, each)) > len(each) / 2 for each in ids),
        has_colon=has_colon,
        notes=title_notes(preview.lines[:start]),
    )


def _words(text: str) -> list[str]:
    return re.findall(rf"[^\s{re.escape(ITEM_SEPARATORS)}]+", text)


def _comments(preview: Preview) -> int:
    """How many lines of them come first."""
    return next((index for index, line in enumerate(preview.lines) if not line.text.startswith("#")), 0)


def _are_most(rows: list[list[str]], preview: Preview) -> bool:
    return bool(rows) and 2 * len(rows) >= sum(len(filled_cells(row)) > 2 for row in preview.rows)


def _is_table(preview: Preview, rows: list[list[str]]) -> bool:
    """Histories of one length are rare, and believed only between spaces, and with nothing like a time in them."""
    width, count = Counter(map(len, rows)).most_common(1)[0]
    if preview.delimiter == "::" or width < 2:
        return True
    if count >= 0.8 * len(rows) and 2 * len({row[0] for row in rows if row}) <= len(rows):
        return True  # Its users have several lines each.
    has_a_cell_for_each = preview.delimiter != " " and len(filled_cells(preview.rows[-1])) == len(rows[-1])
    has_time = width < 8 and any(map(is_time, rows[-1][1:])) and not all(map(is_time, rows[-1][1:]))
    return 2 * count > len(rows) and (has_time or (has_a_cell_for_each and count >= 0.8 * len(rows)))


def _is_like_ids(words: list[str]) -> bool:
    return bool(words) and (
        words[0][0].isdigit() or 2 * sum(bool(re.search(r"\d", word)) for word in words) > len(words)
    )
