"""The bytes that a rank sends for the tables in a step, on average over the ranks."""

from collections.abc import Mapping

from recbench.embeddings import Tables
from recbench.parallel.estimates import PlannedTable

_ID_BYTES = 8
_VALUE_BYTES = 4


def table_traffic(
    planned: list[PlannedTable], tables: Tables, ranks: int, batch_size: int, ids_per_sample: Mapping[str, float]
) -> dict[str, float]:
    """`ids` to their rows' ranks, `rows` back and their gradients out, and the `gradients` of replicated tables."""
    sent = dict.fromkeys(("ids", "rows", "gradients"), 0.0)
    for table in planned:
        spec, holder = tables.specs[table.name], tables.holders[table.name]
        if holder == "replica":
            sent["gradients"] += 2 * spec.rows * spec.dim * _VALUE_BYTES
            continue
        # Where rows go by id, every rank gets a length for each sample, and sends back a partial sum for each bag.
        by_id = holder == "store" or table.sharding == "row_wise"
        slices = table.shards[:1] if by_id else table.shards
        ids, bags = batch_size * ids_per_sample.get(table.name, 0), batch_size * (ranks if by_id else 1)
        sent["ids"] += len(slices) * (ids * (_ID_BYTES + _VALUE_BYTES * spec.weighted) + bags * _VALUE_BYTES)
        sent["rows"] += 2 * (bags if tables.pooled else ids) * sum(each.shape[1] for each in slices) * _VALUE_BYTES
    return {name: size * (ranks - 1) / ranks for name, size in sent.items()}
