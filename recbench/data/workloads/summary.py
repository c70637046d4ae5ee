"""A log boiled down to counts and fitted distributions, and a synthetic config of that shape.

Neither holds an id. The config holds none of the log's text: no column name and no path either.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import yaml

from recbench.data.files import Bag, Categories, Clicks, Histories
from recbench.data.schema import CLICK_GROUP
from recbench.data.workloads.distribution import Distribution
from recbench.data.workloads.fitting import (
    Skew,
    drawn_length_figures,
    expected_skew,
    fit_ids,
    fit_lengths,
    ks_distance,
    length_figures,
)
from recbench.errors import UsageError

_TOLERANCE = 0.1
"""A fit that is further than this share from one of the log's main figures gets a warning."""
_COUNTED_AT_ONCE = 2**17
_SEQUENCES_PER_BATCH = 32
_CLICKS_PER_BATCH = 128
_EVALUATED_SHARE = 0.1
_HEADER = "# Synthetic data in the shape of a log, fitted by `recbench describe`.\n"


@dataclass(frozen=True)
class Fit:
    law: Distribution
    source: dict[str, float]
    reproduced: dict[str, float]
    """The same figures, of the law's draws."""
    skew: Skew | None = None
    """What a law of ids was fitted to."""

    @classmethod
    def of_ids(cls, counts: np.ndarray) -> Self:
        """From the events of each id."""
        skew = Skew.of(counts)
        law = fit_ids(skew)
        return cls(law, skew.figures(), expected_skew(law, skew.events).figures(), skew)

    @classmethod
    def of_column(cls, column: Categories | Bag) -> Self:
        return cls.of_ids(_count_ids(column.codes[:, None], [len(column.ids)])[0])

    @classmethod
    def of_lengths(cls, offsets: np.ndarray) -> Self:
        lengths = np.diff(offsets)
        law = fit_lengths(lengths)
        return cls(law, length_figures(lengths), drawn_length_figures(law) | {"ks_distance": ks_distance(law, lengths)})

    def scaled(self, factor: float) -> Distribution:
        """For that many times the events and distinct ids. Lengths stay as they are."""
        return self.law if factor == 1 or self.skew is None else fit_ids(self.skew.scaled(factor))

    def misses(self) -> list[str]:
        """Those of the figures that a fit is held to which it does not reproduce."""
        held = (figure for figure in ("p50", "p90", "distinct", "top_1_percent_share") if figure in self.source)
        return [
            figure
            for figure in held
            if abs(self.reproduced[figure] - self.source[figure]) > _TOLERANCE * self.source[figure]
        ]

    def as_json(self) -> dict[str, Any]:
        return self.source | {
            "fit": {"family": self.law.family, "distribution": self.law.settings(), **self.reproduced}
        }


class Summary(ABC):
    def __init__(self, log: Histories | Clicks, rows: int, positives: dict[str, int]) -> None:
        self.layout, self.columns, self.time_range, self.account = (
            log.layout,
            log.columns,
            log.time_range,
            log.account(),
        )
        self.rows, self.positives = rows, positives

    @abstractmethod
    def fits(self) -> dict[str, Fit]: ...

    def as_json(self) -> dict[str, Any]:
        labels = {task: {"positives": count, "rate": count / self.rows} for task, count in self.positives.items()}
        return {
            "layout": self.layout,
            "columns": self.columns,
            "time_range": self.time_range,
            "rows": self.rows,
            "labels": labels,
        }


class HistoriesSummary(Summary):
    def __init__(self, log: Histories) -> None:
        positives = (
            {} if log.ratings is None else _count(log.task_names, log.ratings, lambda rows: rows >= log.threshold)
        )
        super().__init__(log, len(log.items), positives)
        self.users, self.item_count = len(log.offsets) - 1, log.item_count
        self.lengths = Fit.of_lengths(log.offsets)
        self.items = Fit.of_column(Categories(log.items, log.item_ids))
        features = (
            ({str(log.columns["action"]): log.action} if log.action else {}) | log.user_features | log.event_features
        )
        self.features = {name: Fit.of_column(column) for name, column in features.items()}
        self.action = self.features[str(log.columns["action"])] if log.action else None

    def fits(self) -> dict[str, Fit]:
        return {"lengths": self.lengths, "items": self.items} | ({"actions": self.action} if self.action else {})

    def as_json(self) -> dict[str, Any]:
        return {
            "kind": "interactions",
            **super().as_json(),
            "users": self.users,
            "items": self.item_count,
            "lengths": self.lengths.as_json(),
            "item_skew": self.items.as_json(),
            "categorical": {name: fit.as_json() for name, fit in self.features.items()},
        }


class BagSummary:
    def __init__(self, bag: Bag) -> None:
        self.lengths, self.weighted = Fit.of_lengths(bag.offsets), bag.weights is not None
        self.ids = Fit.of_column(bag) if len(bag.codes) else None

    def as_json(self) -> dict[str, Any]:
        ids = self.ids.as_json() if self.ids else {"distinct": 0}
        return ids | {"lengths": self.lengths.as_json(), "weighted": self.weighted}


class ClicksSummary(Summary):
    def __init__(self, log: Clicks) -> None:
        super().__init__(
            log, len(log.labels), _count(log.label_names, log.labels.reshape(len(log.labels), -1), np.asarray)
        )
        self.clicks = self.positives[log.label_names[0]]
        self.missing_shares = {
            name: count / self.rows for name, count in _count(log.dense_names, log.dense, np.isnan).items()
        }
        counts = _count_ids(log.categorical, log.id_counts)
        self.features = {name: Fit.of_ids(each) for name, each in zip(log.categorical_names, counts, strict=True)}
        self.bags = {name: BagSummary(bag) for name, bag in log.bags.items()}

    def fits(self) -> dict[str, Fit]:
        ids = {name: bag.ids for name, bag in self.bags.items() if bag.ids}
        return self.features | ids | {f"the lengths of {name}": bag.lengths for name, bag in self.bags.items()}

    def as_json(self) -> dict[str, Any]:
        return {
            "kind": "clicks",
            **super().as_json(),
            "users": None,  # A click log does not say which of its columns these are.
            "items": None,
            "clicks": self.clicks,
            "click_rate": self.clicks / self.rows,
            "dense": {name: {"missing_share": share} for name, share in self.missing_shares.items()},
            "categorical": {name: fit.as_json() for name, fit in self.features.items()},
            "bags": {name: bag.as_json() for name, bag in self.bags.items()},
        }


def summarise(log: Histories | Clicks) -> HistoriesSummary | ClicksSummary:
    return HistoriesSummary(log) if isinstance(log, Histories) else ClicksSummary(log)


def synthetic_config(summary: HistoriesSummary | ClicksSummary, scale: float = 1) -> str:
    """YAML for `--config`. A rank's epoch has `scale` times the log's samples and distinct ids, as skewed."""
    data = _sequences(summary, scale) if isinstance(summary, HistoriesSummary) else _clicks(summary, scale)
    return _HEADER + yaml.safe_dump({"data": data}, sort_keys=False, default_flow_style=None, width=120)


def _sequences(summary: HistoriesSummary, scale: float) -> dict[str, Any]:
    arguments = _epoch(summary.users * scale, _SEQUENCES_PER_BATCH)
    # With their nulls, which clear the laws of a config that this one is laid over.
    arguments |= {"lengths": vars(summary.lengths.law), "items": vars(summary.items.scaled(scale))}
    if summary.action:  # A larger log has no more kinds of action.
        arguments["actions"] = vars(summary.action.law)
    if summary.positives:
        arguments["tasks"] = len(summary.positives)
    return {"class_path": "recbench.data.SyntheticSequences", "init_args": arguments}


def _clicks(summary: ClicksSummary, scale: float) -> dict[str, Any]:
    if not summary.features and not summary.bags:
        raise UsageError("The log has no categorical column to fit. Name at least one with --categorical or --bags.")
    groups: list[dict[str, Any]] = [{"ids": fit.scaled(scale).settings()} for fit in summary.features.values()]
    for bag in summary.bags.values():
        ids = bag.ids.scaled(scale) if bag.ids else Distribution(max=0)
        groups.append({"ids": ids.settings(), "lengths": bag.lengths.law.settings(), "weighted": bag.weighted})
    features = {f"{CLICK_GROUP}_{number}": {"group": CLICK_GROUP, **group} for number, group in enumerate(groups)}
    arguments = _epoch(summary.rows * scale, _CLICKS_PER_BATCH)
    arguments |= {"dense": max(1, len(summary.missing_shares)), "features": features}  # The labels need one.
    return {"class_path": "recbench.data.SyntheticClicks", "init_args": arguments}


def _epoch(samples: float, batch_size: int) -> dict[str, Any]:
    batches = max(1, round(samples / batch_size))
    return {"batch_size": batch_size, "batches": batches, "eval_batches": math.ceil(batches * _EVALUATED_SHARE)}


def _count(names: Sequence[str], rows: np.ndarray, counts: Callable[[np.ndarray], np.ndarray]) -> dict[str, int]:
    """For each column, the rows in which `counts` gives 1."""
    return dict(
        zip(names, np.sum([counts(chunk).sum(axis=0) for chunk in _chunks(rows)], axis=0).tolist(), strict=True)
    )


def _count_ids(ids: np.ndarray, id_counts: Sequence[int]) -> list[np.ndarray]:
    """The events of each id, for each column of `ids`."""
    counts = [np.zeros(count, np.int64) for count in id_counts]
    for chunk in _chunks(ids):
        for counted, column in zip(counts, chunk.T, strict=True):
            np.add.at(counted, column.astype(np.intp), 1)
    return counts


def _chunks(rows: np.ndarray) -> Iterable[np.ndarray]:
    """So that a log which is mapped from disk is never copied whole."""
    return (rows[start : start + _COUNTED_AT_ONCE] for start in range(0, len(rows), _COUNTED_AT_ONCE))
