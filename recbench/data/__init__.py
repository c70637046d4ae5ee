"""Batches, and the generators and readers that make them.

The names below load on first use, so that `files` and `workloads` can be imported without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from recbench.data.batch import Batch, ClickBatch, Holdout, SequenceBatch, keyed_ids
    from recbench.data.clicks import ClickLog
    from recbench.data.interactions import InteractionLog
    from recbench.data.listening import SyntheticListening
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
    "SyntheticListening",
    "SyntheticSequences",
    "keyed_ids",
]

_MODULES = ("batch", "clicks", "interactions", "listening", "module", "schema", "synthetic", "workloads.distribution")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # All at once: jsonargparse finds a bare class name, such as ClickLog, only among the subclasses that are loaded.
    modules = [import_module(f"{__name__}.{module}") for module in _MODULES]
    return next(getattr(module, name) for module in modules if hasattr(module, name))
