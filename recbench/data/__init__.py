"""Batches, and the generators and readers that make them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from recbench.data.batch import Batch, ClickBatch, Holdout, SequenceBatch, keyed_ids
    from recbench.data.clicks import ClickLog
    from recbench.data.interactions import InteractionLog
    from recbench.data.module import RecData, Split
    from recbench.data.schema import ClickSchema, Feature, Schema, SequenceSchema
    from recbench.data.synthetic import FeatureGroup, SyntheticClicks, SyntheticSequences
    from recbench.data.workloads.distribution import Distribution

__all__ = [
    "Batch",
    "ClickBatch",
    "ClickLog",
    "ClickSchema",
    "Distribution",
    "Feature",
    "FeatureGroup",
    "Holdout",
    "InteractionLog",
    "RecData",
    "Schema",
    "SequenceBatch",
    "SequenceSchema",
    "Split",
    "SyntheticClicks",
    "SyntheticSequences",
    "keyed_ids",
]

_MODULES = ("batch", "clicks", "interactions", "module", "schema", "synthetic", "workloads.distribution")


def __getattr__(name: str) -> Any:
    """On demand, so that `files` and `workloads` load without torch. All at once, so that configs can name any."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    modules = [import_module(f"{__name__}.{module}") for module in _MODULES]
    return next(getattr(module, name) for module in modules if hasattr(module, name))
