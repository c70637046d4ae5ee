"""Batches, and the generators and readers that make them."""

from recbench.data.batch import Batch, ClickBatch, Holdout, SequenceBatch, keyed_ids
from recbench.data.clicks import ClickLog
from recbench.data.interactions import InteractionLog
from recbench.data.module import RecData, Split
from recbench.data.schema import ClickSchema, Feature, Schema, SequenceSchema
from recbench.data.synthetic import FeatureGroup, SyntheticClicks, SyntheticSequences
from recbench.workloads.distribution import Distribution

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
