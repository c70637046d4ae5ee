"""A log boiled down to counts and fitted distributions, and a synthetic config of that shape.

Neither holds an id. The config holds none of the log's text: no column name and no path either.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import yaml

from recbench.data.files import Clicks, Histories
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

    @classmethod
    def of_ids(cls, skew: Skew) -> Self:
        law = fit_ids(skew)
        return cls(law, skew.figures(), expected_skew(law, skew.events).figures())

    def error(self, figure: str) -> float:
        return self.reproduced[figure] / self.source[figure] - 1

    def misses(self) -> list[str]:
        """Those of the figures that a fit is held to which it does not reproduce."""
        held = (figure for figure in ("p50", "p90", "distinct", "top_1_percent_share") if figure in self.source)
        return [figure for figure in held if abs(self.error(figure)) > _TOLERANCE]

    def as_json(self) -> dict[str, Any]:
        return self.source | {
            "fit": {"family": self.law.family, "distribution": self.law.settings(), **self.reproduced}
        }


class HistoriesSummary:
    def __init__(self, log: Histories) -> None:
        lengths = np.diff(log.offsets)
        self.layout, self.rows, self.users = log.layout, len(log.items), len(lengths)
        self.skew = Skew.of(_count_ids(log.items[:, None], [log.item_count])[0])
        law = fit_lengths(lengths)
        reproduced = drawn_length_figures(law) | {"ks_distance": ks_distance(law, lengths)}
        self.lengths = Fit(law, length_figures(lengths), reproduced)
        self.items = Fit.of_ids(self.skew)

    def fits(self) -> dict[str, Fit]:
        return {"lengths": self.lengths, "items": self.items}

    def as_json(self) -> dict[str, Any]:
        counts = {"rows": self.rows, "users": self.users, "items": self.skew.distinct}
        shapes = {"lengths": self.lengths.as_json(), "item_skew": self.items.as_json()}
        return {"kind": "interactions", "layout": self.layout, **counts, **shapes}


class ClicksSummary:
    def __init__(self, log: Clicks) -> None:
        self.layout, self.rows, self.clicks = log.layout, len(log.labels), int(np.count_nonzero(log.labels))
        missing = np.sum([np.isnan(chunk).sum(axis=0) for chunk in _chunks(log.dense)], axis=0)
        self.missing_shares = dict(zip(log.dense_names, (missing / self.rows).tolist(), strict=True))
        counts = _count_ids(log.categorical, log.id_counts)
        self.skews = {name: Skew.of(each) for name, each in zip(log.categorical_names, counts, strict=True)}
        self.features = {name: Fit.of_ids(skew) for name, skew in self.skews.items()}

    def fits(self) -> dict[str, Fit]:
        return self.features

    def as_json(self) -> dict[str, Any]:
        return {
            "kind": "clicks",
            "layout": self.layout,
            "rows": self.rows,
            "users": None,  # A click log does not say which of its columns these are.
            "items": None,
            "clicks": self.clicks,
            "click_rate": self.clicks / self.rows,
            "dense": {name: {"missing_share": share} for name, share in self.missing_shares.items()},
            "categorical": {name: fit.as_json() for name, fit in self.features.items()},
        }


Summary = HistoriesSummary | ClicksSummary


def summarise(log: Histories | Clicks) -> Summary:
    return HistoriesSummary(log) if isinstance(log, Histories) else ClicksSummary(log)


def synthetic_config(summary: Summary, scale: float = 1) -> str:
    """YAML for `--config`. A rank's epoch has `scale` times the log's samples and distinct ids, as skewed."""
    data = _sequences(summary, scale) if isinstance(summary, HistoriesSummary) else _clicks(summary, scale)
    return _HEADER + yaml.safe_dump({"data": data}, sort_keys=False, default_flow_style=None, width=120)


def _sequences(summary: HistoriesSummary, scale: float) -> dict[str, Any]:
    items = _ids(summary.items, summary.skew, scale)
    arguments = _epoch(summary.users * scale, _SEQUENCES_PER_BATCH)
    # With their nulls, which clear the laws of a config that this one is laid over.
    arguments |= {"lengths": vars(summary.lengths.law), "items": vars(items)}
    return {"class_path": "recbench.data.SyntheticSequences", "init_args": arguments}


def _clicks(summary: ClicksSummary, scale: float) -> dict[str, Any]:
    if not summary.features:
        raise UsageError("The log has no categorical column to fit. Name at least one with --categorical.")
    features = {
        f"{CLICK_GROUP}_{number}": {"group": CLICK_GROUP, "ids": _ids(summary.features[name], skew, scale).settings()}
        for number, (name, skew) in enumerate(summary.skews.items())
    }
    arguments = _epoch(summary.rows * scale, _CLICKS_PER_BATCH)
    arguments |= {"dense": max(1, len(summary.missing_shares)), "features": features}  # The labels need one.
    return {"class_path": "recbench.data.SyntheticClicks", "init_args": arguments}


def _epoch(samples: float, batch_size: int) -> dict[str, Any]:
    batches = max(1, round(samples / batch_size))
    return {"batch_size": batch_size, "batches": batches, "eval_batches": math.ceil(batches * _EVALUATED_SHARE)}


def _ids(fit: Fit, skew: Skew, scale: float) -> Distribution:
    return fit.law if scale == 1 else fit_ids(skew.scaled(scale))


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
