"""Static and dynamic embedding tables, on TorchRec's sharded collections."""

from recbench.embeddings.config import Table, TableOptimizer
from recbench.embeddings.tables import Tables

__all__ = ["Table", "TableOptimizer", "Tables"]
