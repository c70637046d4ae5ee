"""From a path to a log."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from recbench.errors import UsageError
from recbench.readers import log_file
from recbench.readers.columns import ClickColumns, InteractionColumns
from recbench.readers.logs import Clicks, Histories


def read_interactions(path: Path, columns: InteractionColumns | None = None) -> Histories:
    if re.fullmatch(r"\d+( \d+)+\s*", _first_line(path)):
        lines = [line.split()[1:] for line in path.read_text().splitlines()]
        items, known = pd.factorize(np.concatenate(lines))
        offsets = np.cumsum([0, *map(len, lines)])
        return Histories(items.astype(np.int32), None, offsets, len(known), "a line of items for each user")
    log = log_file.read_interactions(path)
    order = np.lexsort((log.seconds, log.users))
    offsets = np.concatenate([[0], np.bincount(log.users).cumsum()])
    items = log.items[order].astype(np.int32)
    return Histories(items, log.seconds[order].astype(np.int64), offsets, int(items.max()) + 1, "delimited text")


def read_clicks(path: Path, columns: ClickColumns | None = None) -> Clicks:
    dense, categorical = (tuple(f"{kind}{n + 1}" for n in range(count)) for kind, count in (("I", 13), ("C", 26)))
    table = pd.read_csv(path, sep="\t", names=["label", *dense, *categorical], dtype=dict.fromkeys(categorical, str))
    codes = np.stack([pd.factorize(table[name], use_na_sentinel=False)[0] for name in categorical], axis=1)
    counts = tuple((codes.max(axis=0) + 1).tolist())
    labels, values = table["label"].to_numpy(np.uint8), table[list(dense)].to_numpy(np.float32)
    return Clicks(labels, values, codes.astype(np.int32), dense, categorical, counts, "Criteo's TSV")


def read_any(path: Path, columns: InteractionColumns | ClickColumns | None = None) -> Histories | Clicks:
    """The kind of log that `columns` is for, or else the kind that the file looks like."""
    if isinstance(columns, ClickColumns) or (columns is None and _first_line(path).count("\t") > 13):
        return read_clicks(path, columns)
    return read_interactions(path, columns)


def _first_line(path: Path) -> str:
    try:
        with path.open(errors="replace") as file:
            return file.readline()
    except OSError as error:
        raise UsageError(f"Cannot read the data file {path}: {error.strerror}. Check DATA or --data.") from None
