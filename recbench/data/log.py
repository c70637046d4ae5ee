"""What both kinds of log share as sources: a file for each split, and ids that are numbered alike in all of them."""

import re
import warnings
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import pyarrow as pa
import torch

from recbench.data.checks import TableRows, rows_for
from recbench.data.files import Clicks, Histories
from recbench.data.files.layouts import Format
from recbench.data.files.source import Paths
from recbench.data.module import RecData, Split
from recbench.data.schema import Feature
from recbench.data.vocabulary import UNKNOWN, Vocabulary, extended, for_output
from recbench.errors import UsageError

File = TypeVar("File", Clicks, Histories)

_CONTEXTS = {"train": "training", "val": "validation", "test": "test"}
_FEATURES_NAMED = 5


@dataclass(frozen=True)
class _Numbering:
    ids: dict[str, pa.Array]
    numbers: dict[tuple[Split, str], np.ndarray | None]
    """By file and feature: the model's number for each of the file's codes. None where they are the same."""


class Log(RecData, Generic[File]):
    predicted_split: ClassVar[Split] = "predict"
    max_ids: int | None = None

    def __init__(
        self,
        val_path: str | list[str] | None = None,
        test_path: str | list[str] | None = None,
        predict_path: str | list[str] | None = None,
        format: Format | None = None,
        **kwargs: Any,
    ) -> None:
        """A source that reads files.

        Args:
            val_path: Validate on all of this, and on no part of `path`.
            test_path: Test on all of this, and on no part of `path`.
            predict_path: The rows that `recbench predict` scores, if they are not those of `path`.
            format: The layout of the files. Leave it out to tell it from their content.
        """
        super().__init__(**kwargs)
        self.val_path, self.test_path, self.predict_path, self.format = val_path, test_path, predict_path, format
        self._stage = "fit"
        self._trained_on: Vocabulary | None = None
        self._format_1 = False
        self._read_before: dict[str, File] = {}
        self._checks_at_once = False

    @abstractmethod
    def _read_files(self) -> dict[Split, File]:
        """By `_read`. The main file stands under `train`, whichever splits it serves."""

    @abstractmethod
    def _raw_ids(self, file: File) -> dict[Feature, pa.Array]:
        """The file's features, as yet without their counts. Each has its ids, in the order of the file's codes."""

    @abstractmethod
    def _ordered_columns(self) -> dict[str, list[str]]:
        """For `Vocabulary.columns`."""

    def match_model(self, stage: str, tables: TableRows, trained_on: Vocabulary | None, format_1: bool) -> None:
        if trained_on and trained_on.max_ids != self.max_ids:
            raise UsageError(f"The model was trained with data.max_ids at {trained_on.max_ids}. Set it to that.")
        if (stage, tables, trained_on, format_1) != (self._stage, self._table_rows, self._trained_on, self._format_1):
            self._forget()
        self._stage, self._trained_on, self._format_1 = stage, trained_on, format_1
        super().match_model(stage, tables, trained_on, format_1)

    def setup(self, stage: str) -> None:
        assert self._files
        if damaged := [key for key, file in self._read_before.items() if not self.is_cache_sound(file.unchecked)]:
            self._read_before = {key: file for key, file in self._read_before.items() if key not in damaged}
            self._checks_at_once = True
            self._forget()

    def id_vocabulary(self) -> Vocabulary:
        return Vocabulary(self._numbering.ids, self._ordered_columns(), self.max_ids)

    @cached_property
    def training_digest(self) -> str | None:
        return self._main.source.digest() if self._main.source else None

    def reads(self, path: Path) -> bool:
        sources = [file.source for file in self._files.values() if file.source]
        return path.exists() and any(path.samefile(each) for source in sources for each in source.files)

    def how_it_was_read(self) -> list[str]:
        return [f"{file.source}\n{file.account()}" for file in self._files.values()]

    def mlflow_inputs(self, workload: dict[str, Any]) -> list[dict[str, Any]]:
        return [
            {
                "name": str(file.source),
                "digest": file.source.digest(),
                "context": _CONTEXTS[split],
                "source_type": "local",
                "source": {"uri": str(file.source.given[0].absolute())},
                "profile": {"files": len(file.source.files), "layout": file.layout, "columns": file.columns},
            }
            for split, file in self._files.items()
            if file.source
        ]

    @property
    def _predicting(self) -> bool:
        return self._stage == "predict"

    def _own_paths(self) -> dict[Split, Paths]:
        """Of the splits that are not part of the main file, and that this stage can use."""
        paths: dict[Split, Paths | None] = {"val": self.val_path, "test": self.test_path}
        if self._predicting:
            paths = {"predict": self.predict_path}
        return {split: path for split, path in paths.items() if path}

    def _read(self, reader: Any, path: Paths, columns: Any) -> File:
        """Once, as each reading checks the cache's arrays."""
        if (key := repr((path, columns, self._predicting))) not in self._read_before:
            check = self.ranks == 1 or self._checks_at_once
            self._read_before[key] = reader(path, columns, check, self.format, labelled=not self._predicting)
        return self._read_before[key]

    @cached_property
    def _files(self) -> dict[Split, File]:
        return self._read_files()

    @property
    def _main(self) -> File:
        return self._files["train"]

    def _features(self) -> tuple[Feature, ...]:
        counts = {name: min(len(ids), self.max_ids or len(ids)) for name, ids in self._numbering.ids.items()}
        return tuple(
            Feature(each.name, max(counts[each.name], 1), each.group, each.weighted, each.per_item)
            for each in self._raw_ids(self._main)
        )

    def _numbers(self, file: Split, feature: str, codes: np.ndarray) -> np.ndarray:
        numbers = self._numbering.numbers[file, feature]
        return codes if numbers is None else numbers[codes]

    def _for_output(self, file: Split, name: str, ids: pa.Array, codes: np.ndarray) -> pa.Array:
        if (file, name) not in self._output_ids:
            self._output_ids[file, name] = for_output(ids)
        return self._output_ids[file, name].take(np.asarray(codes))

    @cached_property
    def _output_ids(self) -> dict[tuple[Split, str], pa.Array]:
        return {}

    @cached_property
    def _numbering(self) -> _Numbering:
        names = [feature.name for feature in self._raw_ids(self._main)]
        ids = dict(self._trained_on.ids) if self._trained_on else dict.fromkeys(names, pa.array([], pa.large_string()))
        if list(ids) != names:
            raise UsageError(
                f"The model was trained on the features {', '.join(ids)}, and this data has {', '.join(names)}. "
                "Use the data.columns that it was trained with."
            )
        numbers = {}
        for split, file in self._files.items():
            for feature, found in self._raw_ids(file).items():
                name = feature.name
                most = self._most_ids(feature) if split == "train" else 0
                ids[name], numbers[split, name] = extended(ids[name], found, most)
        self._warn_of_unknown_ids(numbers)
        return _Numbering(ids, numbers)

    def _most_ids(self, feature: Feature) -> int | None:
        """A new model is made to fit. A trained one takes new ids only to train them, and only if it has rows."""
        if not self._trained_on:
            return None
        if self._stage != "fit":
            return 0
        if (rows := rows_for(feature, self._table_rows or {})) is None:
            return None
        is_folded = self.max_ids and self.max_ids <= max(rows, len(self._trained_on.ids[feature.name]))
        return None if is_folded else rows

    def _warn_of_unknown_ids(self, numbers: dict[tuple[Split, str], np.ndarray | None]) -> None:
        for split, file in self._files.items():
            counts = [
                f"{unknown:,} of the {len(own):,} ids of {name!r}"
                for (owner, name), own in numbers.items()
                if owner == split and own is not None and (unknown := int((own == UNKNOWN).sum()))
            ]
            if counts:
                more = f", and some of {len(counts) - _FEATURES_NAMED} more features" * (len(counts) > _FEATURES_NAMED)
                trains = (self._stage, split) == ("fit", "train")
                advice = " To learn new ids, train with a dynamic table, or spare rows." * trains
                unknown_ids = f"{file.source}: the model has no row for {', '.join(counts[:_FEATURES_NAMED])}{more}"
                warnings.warn(f"{unknown_ids}. They read as zeros.{advice}", stacklevel=1)

    def _forget(self) -> None:
        for name in [name for name in vars(self) if isinstance(getattr(type(self), name, None), cached_property)]:
            del vars(self)[name]


def feature_names(columns: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """Tables are modules named after their features, which rules out `ad id`, and `type` too."""
    names: list[str] = []
    for column in columns:
        name = re.sub(r"\W", "_", column) or "_"
        while name in (*names, *taken) or hasattr(torch.nn.ModuleDict(), name):
            name += "_"
        names.append(name)
    return names


def warn_of_one_outcome(blocks: Iterable[np.ndarray], tasks: Iterable[str], where: str, positive: str) -> None:
    """`blocks` are labels, [rows, tasks]. It reads only as many as it takes to see both outcomes."""
    seen = np.zeros((2, len(names := list(tasks))), bool)
    for labels in blocks:
        seen |= [(labels == 0).any(axis=0), (labels != 0).any(axis=0)]
        if seen.all():
            return
    for name, (has_negative, has_positive) in zip(names, seen.T, strict=True):
        if has_negative != has_positive:
            lack = f"{'nothing but' if has_positive else 'no'} {positive}{'s' * bool(has_positive)} in {name!r}"
            warnings.warn(f"{where} have {lack}, so it has no AUC or NE there. Hold out other rows.", stacklevel=1)
