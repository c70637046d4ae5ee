"""Settles which column plays which role: as the user says, and else by its name and its first rows."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recbench.data.files import values
from recbench.data.files.columns import (
    ClickColumns,
    Format1Columns,
    InteractionColumns,
    candidates,
    find_column,
    listed,
    plain_name,
    require_distinct,
    several,
)
from recbench.data.files.tables import Cells, ColumnsError, SourceTable
from recbench.data.files.times import EARLIEST_EPOCH, TimeParser
from recbench.errors import UsageError

_SINGLE_ROLES = ("user", "item", "time", "label", "action", "weight")
_KINDS = ("dense", "categorical", "bags")
_NAMED_AS = {
    "dense": re.compile(r"^(i|int|dense|num|numeric|cont)_?(feature_?)?\d+$|^dense_|:float$", re.IGNORECASE),
    "categorical": re.compile(
        r"(?i:^(c|cat|categorical|sparse)_?(feature_?)?\d+$|^(cat|sparse)_|[\W_]id$|^(user|item)(id)?$|:token$)|[a-z]I[dD]$"
    ),
}
_DRESSED_NUMBER = (
    r"^[-−(]?\p{Sc}?-?\d+([.,\pZ]\d+)?([.,\pZ]\d{3})*([.,]\d+)?[-)]?(\pZ?[%\p{Sc}]|\pZ\pL{1,3})?$"  # $1,234.5 or 7 kg
)
_GROUPED_NUMBER = r"^-?\d+((,\d\d)*[.,\pZ]\d{3})*([.,]\d+)?$"  # 1,234.5 or 1 234,5 or 1,23,456
_BRACKETED = r"^\[[^\[\]]*\]$|^\{[^:{}]*\}$"
_ROW_NUMBERS = ("", "id", "index", "unnamed0", "indexlevel0")
_OUTCOME = re.compile(
    r"(is|was|did|has|post)?(label.*|.*label|target|y|(click|clk|conversion|convert|conv|cvr|purchase|buy|bought|order|"
    r"pay|paid|install|download|attribut(ion|e)|(add(ed)?(to)?)?cart|like|dislike|hate|fav(ou?rite)?|collect|follow|"
    r"share|forward|comment|reply|retweet|subscribe|finish|complete|skip|longview|profileenter|readcomment)(e?d|ped)?)"
    r"(flag|\d+)?"
)
_CHANCE = 1e-9
"""How unlikely it must be that a feature is 1 only where the label is, before it is taken for a label."""
_TIME_WORD = re.compile(r"(?i:time|date|stamp|(^|[\W_])(ts|dt|day|when)($|[\W_])|[\W_]at$)|[a-z]At$")
_DAY = 86_400
_PLAUSIBLE_SECONDS = (631_152_000, 2_208_988_800)  # 1990 to 2040


@dataclass
class Roles:
    """For each role, its columns by their positions from 0."""

    table: SourceTable
    columns: dict[str, list[int]] = field(default_factory=dict)
    id_weights: dict[int, int] = field(default_factory=dict)
    """From a bag to its weights."""

    def __getitem__(self, role: str) -> list[int]:
        return self.columns.get(role, [])

    def of(self, *roles: str) -> list[int]:
        return [column for role in roles for column in self[role]]

    def names(self, role: str) -> list[str]:
        return _names(self.table, self[role])

    def find(self, role: str, chosen: Iterable[int | str | None], required: bool = True) -> None:
        present = (each for each in chosen if required or len(candidates(self.table.names, role, each)) == 1)
        self.columns[role] = [find_column(self.table, role, each) for each in present]

    def others(self) -> list[int]:
        taken = set(self.of(*self.columns))
        return [column for column in range(len(self.table.names)) if column not in taken]

    def require_distinct(self, *roles: str) -> None:
        require_distinct(self.table, self.of(*roles))
        names = _names(self.table, self.of(*roles))
        if twice := [name for name in names if names.count(name) > 1]:
            raise UsageError(f"{self.table.header_place}: several columns are named {twice[0]!r}. Rename all but one.")

    def by_name(self) -> dict[str, str | list[str]]:
        """As a log gives them. A click log has each kind of feature, if only as an empty list."""
        named = {role: self.names(role) for role in self.columns if self[role] or role in _KINDS}
        if left_out := [name for name in _names(self.table, self.others()) if name]:
            named["left_out"] = left_out
        return {role: each[0] if role in _SINGLE_ROLES and len(each) == 1 else each for role, each in named.items()}


def interaction_roles(table: SourceTable, columns: InteractionColumns, labelled: bool) -> Roles:
    roles = Roles(table, {role: [] for role in ("user", "item", "time")})
    roles.find("user", [columns.user])
    roles.find("item", [columns.item])
    roles.find("label", several(columns.label), required=labelled)
    for role in ("action", "user_features", "event_features"):
        roles.find(role, several(getattr(columns, role)))
    if columns.time is None:
        roles.columns["time"] = _guess_time(roles, columns.time_format)
    elif columns.time is not False:
        roles.find("time", [columns.time])

    for outcome in ("label", "action"):
        require_distinct(table, roles.of("user", "item", "time", outcome))
        if leaks := [column for column in roles.of("user_features", "event_features") if column in roles[outcome]]:
            raise ColumnsError(
                f"{table.header_place}: {table.names[leaks[0]]!r} is the {outcome}, and as a feature it would give the "
                "model the outcome that it is to predict. Take it out of data.columns.user_features and event_features."
            )
    roles.require_distinct("user_features", "event_features")
    return roles


def _guess_time(roles: Roles, time_format: str | None) -> list[int]:
    """The column with a usual name, unless it holds only durations or days and another has the moments."""
    table, others = roles.table, roles.others()
    named = candidates(table.names, "time")
    if not named:
        if likely := [each for each, cells in _first_rows(table, others).items() if _looks_like_times(cells)]:
            raise _which_time(table, likely)
        if time_format is not None and others:
            find_column(table, "time", None)
        return []

    common = [column for column in others if candidates([table.names[column]], "time")]
    rivals = [each for each in others if each not in named and (each in common or _TIME_WORD.search(table.names[each]))]
    if len(named) == 1 and not rivals:
        return named
    first_rows = _first_rows(table, named + rivals)
    seconds = {each: read for each, cells in first_rows.items() if (read := _seconds(cells, time_format)) is not None}
    grains = {column: _grain(seconds.get(column)) for column in named + rivals}
    # A rival has to hold what may be times: `watch_time` and `updated_by` do not.
    rivals = [each for each in rivals if grains[each] in ("day", "moment")]
    moments = [column for column in named if grains[column] == "moment"]

    def agrees(moment: int, column: int) -> bool:
        """Whether the column says nothing of the order that the moments do not. Time zones may differ."""
        if grains[column] == "day" and plain_name(table.names[moment]) in ("timestamp", "ts"):
            return True  # A partition's date may be that of the export.
        if grains[column] == "day":
            return bool((np.abs(seconds[moment] - seconds[column] - _DAY / 2) < 1.1 * _DAY).all())
        return grains[column] == "count" and plain_name(table.names[column]) == "time" and moment in named + common

    finer = [
        moment
        for moment in moments or [column for column in rivals if grains[column] == "moment"]
        if all(agrees(moment, column) for column in named if column != moment)
    ]
    if len(finer) == 1:
        chosen = finer[0]
    elif len(named) > 1:
        raise _which_time(table, named + rivals)
    else:
        chosen = named[0]
        is_duration = grains[chosen] == "count" and plain_name(table.names[chosen]) == "time"
        is_coarse = grains[chosen] == "day" and any(grains[each] == "moment" for each in rivals if each in common)
        if rivals and (finer or is_duration or is_coarse):
            raise _which_time(table, named + rivals)
    if passed_over := [column for column in named + rivals if column != chosen]:
        table.notes.append(
            f"{table.names[chosen]!r} is taken for the time, and not {listed(_names(table, passed_over))}. "
            "To choose, set data.columns.time."
        )
    return [chosen]


def _which_time(table: SourceTable, columns: list[int]) -> ColumnsError:
    subject = (
        "several columns could be the time:" if columns[1:] else "no column is named as the time, but times are in"
    )
    return ColumnsError(
        f"{table.header_place}: {subject} {listed(_names(table, columns))}. "
        "Choose with data.columns.time, or set it to false to keep the file's order."
    )


def _seconds(cells: Cells, time_format: str | None = None) -> np.ndarray | None:
    for each in dict.fromkeys([time_format, None]):
        with suppress(UsageError):
            return TimeParser(each, []).seconds(cells)
    return None


def _grain(seconds: np.ndarray | None) -> str | None:
    """A `count` is too small to be since 1970, as durations and counters are."""
    if seconds is None:
        return None
    return "count" if np.median(seconds) < EARLIEST_EPOCH else "moment" if (seconds % _DAY).any() else "day"


def _looks_like_times(cells: Cells) -> bool:
    if pa.types.is_temporal(cells.values.type):
        return True
    if values.is_text(cells.values):
        dates = pc.match_substring_regex(cells.values, r"^(\d+[-/.]\w+[-/.]\d+|\w+\.? \w+,? \d{4})([ T,].{0,30})?$")
        if dates.true_count > dates.false_count:
            return True
    seconds = _seconds(cells)
    return seconds is not None and _PLAUSIBLE_SECONDS[0] <= seconds.min() <= seconds.max() < _PLAUSIBLE_SECONDS[1]


def click_roles(table: SourceTable, columns: ClickColumns, labelled: bool) -> Roles:
    roles, weighted = Roles(table), columns.id_weights or {}
    roles.find("label", several(columns.label) or [None], required=labelled)
    for kind in _KINDS:
        roles.find(kind, several(getattr(columns, kind)))
    roles.id_weights = {
        find_column(table, "id_weights", bag): find_column(table, "id_weights", weights)
        for bag, weights in weighted.items()
    }
    roles.columns["id_weights"] = list(dict.fromkeys(roles.id_weights.values()))
    roles.find("weight", several(columns.weight), required=labelled)
    roles.find("keys", several(columns.keys))
    roles.find("ignore", several(columns.ignore), required=labelled)  # Outcomes are among what is ignored.
    require_distinct(table, roles.of("label", *_KINDS, "id_weights", "ignore"))
    require_distinct(table, roles.of("label", "weight"))
    roles.require_distinct("keys")

    bags = list(roles.id_weights)
    if columns.bags is None:
        first_rows = _first_rows(table, roles["categorical"]).items()
        bags += [column for column, cells in first_rows if _joined(cells, table.names[column], columns)]
    roles.columns["bags"] += [column for column in dict.fromkeys(bags) if column not in roles["bags"]]
    roles.columns["categorical"] = [column for column in roles["categorical"] if column not in bags]
    require_distinct(table, roles.of("label", *_KINDS, "id_weights", "ignore"))
    if columns.dense is None or columns.categorical is None:
        _guess_features(roles, columns)
    if not roles.of(*_KINDS):
        raise ColumnsError(f"{table.header_place}: there is no dense or categorical column. List some in data.columns.")
    roles.require_distinct(*_KINDS)

    times = [column for column in roles.others() if candidates([table.names[column]], "time")]
    grains = {column: _grain(_seconds(cells)) for column, cells in _first_rows(table, times).items()}
    roles.columns["time"] = [column for grain in ("moment", "day") for column in grains if grains[column] == grain][:1]
    del roles.columns["ignore"]
    return roles


def _guess_features(roles: Roles, columns: ClickColumns) -> None:
    """Gives the columns that have no role a kind, by their names and else by their values, and says what it did."""
    table, others = roles.table, roles.others()
    first_rows = _first_rows(table, roles["label"] + others)
    labels = [values.as_flags(first_rows[column].values) for column in roles["label"] if column in first_rows]
    said: dict[str, list[str]] = {}
    for column in others:
        name = table.names[column]
        kind, note = _guess_kind(name, first_rows.get(column), labels, columns)
        if kind and getattr(columns, kind) is not None:
            kind, note = None, "left out, as data.columns does not list them."
        if kind:
            roles.columns[kind].append(column)
        if note and name:
            said.setdefault(note, []).append(name)
    table.notes += [f"{listed(names)}: {note}" for note, names in said.items()]


def _guess_kind(
    name: str, cells: Cells | None, labels: list[np.ndarray], columns: ClickColumns
) -> tuple[str | None, str]:
    """The kind, or None for a column that is no feature, and what the user is to be told."""
    if cells is None:
        return None, "left out, as a cell holds neither a value nor a list of values."
    column = cells.values
    named = next((kind for kind, pattern in _NAMED_AS.items() if pattern.search(name)), None)
    if (
        candidates([name], "time")
        or plain_name(name) in _ROW_NUMBERS
        or (not named and pa.types.is_temporal(column.type))
    ):
        return None, "left out, as times or row numbers. See data.columns."
    is_outcome = not isinstance(columns, Format1Columns) and _looks_like_label(name, column, [] if named else labels)
    if candidates([name], "label") or is_outcome:
        return None, (
            "left out, as what looks like another label would give the outcome away. "
            "List it in data.columns.label to predict it too, in dense if it is a feature, or in ignore."
        )
    joined = _joined(cells, name, columns)
    if joined == "fractions":
        return None, "left out, as lists of numbers that are not ids. If they weigh a bag, see data.columns.id_weights."
    if joined == "ids":
        return "bags", "" if values.is_list(column) else "read as bags of ids. To choose, set data.columns.bags."
    if joined == "words":
        return "categorical", "each cell is read as one id. If it joins several, list the column in data.columns.bags."
    if named:
        return named, ""
    if _holds_numbers(column):
        return "dense", "read as dense. If any holds ids, list it in data.columns.categorical."
    return "categorical", ""


def _looks_like_label(name: str, column: pa.Array, labels: list[np.ndarray]) -> bool:
    """Flags that are named after an outcome, or that are set only where a label is, as a purchase follows a click."""
    if values.is_list(column):
        return False
    flags = values.as_flags(column)
    if not np.isin(flags[~np.asarray(values.is_missing(column))], (-1, 0, 1)).all():
        return False
    is_set = flags == 1
    follows = (label[is_set].all() and np.mean(label == 1) ** is_set.sum() < _CHANCE for label in labels)
    return bool(_OUTCOME.fullmatch(plain_name(name))) or any(follows)


def _joined(cells: Cells, name: str, columns: ClickColumns) -> str | None:
    """What the cells are unmistakably lists of: `ids`, `fractions`, or `words`, which may also be one id's parts."""
    column, parser = cells.values, values.ListParser(separator := columns.separator_of(name))
    if columns.verbatim and not values.is_list(column):
        return None
    if values.is_list(column) or name.endswith((":token_seq", ":float_seq")):
        flat = parser.split(cells)[0].values
        return "fractions" if name.endswith(":float_seq") or _has_fractions(flat) else "ids"
    if not values.is_text(column):
        return None
    present = column.filter(pc.invert(values.is_missing(column)))
    is_bracketed = len(present) > 0 and not pc.match_substring_regex(present, _BRACKETED).false_count
    if not (is_bracketed or separator or values.separator_in(present)):
        return None
    try:
        pieces, lengths = parser.split(cells)
    except UsageError:  # Lists that are cut short are to be refused, but a title may start with a bracket.
        return "ids" if is_bracketed else None
    kind = "fractions" if _has_fractions(pieces.values) else "ids"
    counts = set(lengths[~np.asarray(values.is_missing(column))].tolist())
    if is_bracketed:
        return None if counts in ({1}, {2}) else kind  # A range, such as `[18-25]` or `[0, 5]`, is one id.
    if len(counts) < 2:
        return None  # Such as `US|en`, which crosses two features.
    is_rare = parser.separator in (separator, *values.SEPARATORS[:3])
    # Commas and spaces also occur in a number, and a few broken numbers must not pass for lists.
    is_list = (lengths > 1) & ~np.asarray(pc.match_substring_regex(column, _GROUPED_NUMBER))
    if np.isfinite(values.as_floats(pieces.values)).mean() > 0.9 and (is_rare or 10 * is_list.sum() >= len(present)):
        return kind
    return "words" if is_rare else None


def _has_fractions(pieces: pa.Array) -> bool:
    floats = values.as_floats(pieces)
    floats = floats[np.isfinite(floats)]
    return bool(2 * len(floats) > len(pieces) and (floats % 1).any())


def _holds_numbers(column: pa.Array) -> bool:
    if not values.is_text(column):
        return values.is_number(column)
    # Numbers that are broken or dressed up are to be refused, and must not turn a column into categories.
    present = column.filter(pc.invert(values.is_missing(column)))
    numbers = pc.match_substring_regex(present, f"{values.NUMBER}|{_DRESSED_NUMBER}")
    is_padded = pc.match_substring_regex(present, r"^0\d+$").true_count > 0
    return bool(2 * numbers.true_count > len(present) and not is_padded)


def _first_rows(table: SourceTable, columns: Sequence[int]) -> dict[int, Cells]:
    """Without the columns whose type cannot be read, which are no trouble until they are needed."""
    if not columns:
        return {}
    try:
        block = table.first_block(columns)
    except ColumnsError:
        if len(columns) == 1:
            return {}
        return _first_rows(table, columns[: len(columns) // 2]) | _first_rows(table, columns[len(columns) // 2 :])
    if not block:
        raise table.no_rows()
    return dict(zip(columns, block, strict=True))


def _names(table: SourceTable, columns: Iterable[int]) -> list[str]:
    return [table.names[column] for column in columns]
