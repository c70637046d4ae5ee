"""Static and dynamic embedding tables, on the device or in host memory."""

from recbench.embeddings.config import Table, TableOptimizer
from recbench.embeddings.dynamic import DynamicEmbeddingBagCollection, DynamicEmbeddingCollection, sharders
from recbench.embeddings.eviction import Eviction, Frequency, Recency, TimeToLive
from recbench.embeddings.tables import Tables

__all__ = [
    "DynamicEmbeddingBagCollection",
    "DynamicEmbeddingCollection",
    "Eviction",
    "Frequency",
    "Recency",
    "Table",
    "TableOptimizer",
    "Tables",
    "TimeToLive",
    "sharders",
]
