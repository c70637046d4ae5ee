"""Static and dynamic embedding tables, on the device or in host memory."""

from recbench.embeddings.config import Table, TableOptimizer
from recbench.embeddings.eviction import Eviction, Frequency, Recency, TimeToLive
from recbench.embeddings.tables import Tables

__all__ = ["Eviction", "Frequency", "Recency", "Table", "TableOptimizer", "Tables", "TimeToLive"]
