"""Builds and drives a RowStore by itself."""

import numpy as np
import torch

from recbench.data import keyed_ids
from recbench.embeddings import Table, TableOptimizer
from recbench.embeddings.config import TableSpec
from recbench.embeddings.routing import RowOwnership
from recbench.embeddings.store import Request, RowStore

EXTREMES = [0, -1, 1, 2**63 - 1, -(2**63)]


def make_store(
    device="cpu", tables="ab", optimizer="rowwise_adagrad", ownership=RowOwnership(), kernels=None, dim=8, **settings
):
    table = Table(dim, **({"dynamic": True} | settings))
    specs = [TableSpec(name, table.rows, False, "t", table, range(dim)) for name in tables]
    return RowStore(specs, TableOptimizer(optimizer, lr=0.1), 0, torch.device(device), ownership, kernels)


def request(store, ids, lengths=None, weights=None):
    """`ids` has a list for each table. With `lengths`, they are pooled."""
    counts = lengths or [[len(own)] for own in ids]
    features = {
        spec.name: (np.array(count, np.int32), np.array(own, np.int64))
        for spec, count, own in zip(store.specs, counts, ids, strict=True)
    }
    return Request.of(keyed_ids(features, weights).to(store.device), pooled=lengths is not None)


def held_ids(store, table=0):
    return store.directory.id_map.entries(table).keys.tolist()


class Reports:
    """Stands where PerfCallback's recorder does."""

    def __init__(self):
        self.row = {}

    def add(self, values):
        self.add_each(list(values), torch.tensor(list(values.values())))

    def add_each(self, columns, values):
        for column, value in zip(columns, values.tolist(), strict=True):
            name = column.removeprefix("table/t/")
            self.row[name] = self.row.get(name, 0) + value
