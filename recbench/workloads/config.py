"""A synthetic data config with the shape of a log, and none of its text: no id, column name or path."""

import math
from typing import Any

import yaml

from recbench.errors import UsageError
from recbench.workloads.distribution import Distribution
from recbench.workloads.fitting import fit_ids
from recbench.workloads.shape import Skew
from recbench.workloads.summary import ClicksSummary, Fit, HistoriesSummary, Summary

CLICK_GROUP = "categorical"
"""The entry of model.tables that serves all features of a click log, real or fitted."""

_SEQUENCES_PER_BATCH = 32
_CLICKS_PER_BATCH = 128
_EVALUATED_SHARE = 0.1
_HEADER = "# Synthetic data in the shape of a log, fitted by `recbench describe`.\n"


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
