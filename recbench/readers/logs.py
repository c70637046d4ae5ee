"""The two kinds of log, as the readers return them. Their arrays are read-only, and mapped from the cache."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Histories:
    """Every interaction, by user and then by time. Users and items are numbered from 0, as they first appear."""

    items: np.ndarray
    """[rows], int32"""
    seconds: np.ndarray | None
    """[rows], int64, or None if the file has no times."""
    offsets: np.ndarray
    """[users + 1], int64: user u has the rows from offsets[u] to offsets[u + 1]."""
    item_count: int
    layout: str
    """What the file was taken for, in words."""


@dataclass(frozen=True)
class Clicks:
    """Every row, in the file's order."""

    labels: np.ndarray
    """[rows], uint8: 0 or 1."""
    dense: np.ndarray
    """[rows, dense columns], float32: the file's values, and NaN where one is missing."""
    categorical: np.ndarray
    """[rows, categorical columns], int32: each column's values numbered from 0. Missing is a value like any other."""
    dense_names: tuple[str, ...]
    categorical_names: tuple[str, ...]
    id_counts: tuple[int, ...]
    """The distinct values in each categorical column."""
    layout: str
    """What the file was taken for, in words."""
