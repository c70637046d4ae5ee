"""Reads tables out id by id. It goes through their ordinary lookup, and so serves any sharding and placement."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.distributed as dist

from recbench.data.batch import Batch, keyed_ids
from recbench.embeddings.directory import DynamicDirectory
from recbench.embeddings.tables import Tables

_VALUES_READ_AT_ONCE = 2**24


def ids_with_rows(tables: Tables, name: str) -> np.ndarray | None:
    """Those of a dynamic table, from all ranks and in order. None for a static one, which has a row for each id."""
    if not tables.specs[name].table.dynamic:
        return None
    store = next(store for store in tables.stores() if any(spec.name == name for spec in store.specs))
    assert isinstance(store.directory, DynamicDirectory)
    id_map, table = store.directory.id_map, [spec.name for spec in store.specs].index(name)
    entries, step = id_map.entries(table), store.step + 1
    # As evaluation sees it: without the rows that have expired, or that were made for a batch yet to be trained.
    live = (entries.last_used >= id_map.expired_before(step)) & (entries.born < step)
    gathered: list[np.ndarray] = [entries.keys[live].cpu().numpy()] * dist.get_world_size()
    dist.all_gather_object(gathered, gathered[0])
    return np.unique(np.concatenate(gathered))


@torch.no_grad()
def read_rows(tables: Tables, name: str, ids: np.ndarray, device: torch.device) -> Iterator[tuple[slice, np.ndarray]]:
    """Parts of `ids`, each with its rows: [ids, dim], in float32. All ranks call it alike, in evaluation mode."""
    size = max(1, _VALUES_READ_AT_ONCE // sum(spec.dim for spec in tables.specs.values()))
    for start in range(0, len(ids), size):
        part = slice(start, start + size)
        yield part, tables(_batch_of(tables, name, ids[part]).to(device))[name].float().cpu().numpy()


def _batch_of(tables: Tables, wanted: str, ids: np.ndarray) -> Batch:
    """Each id is a sample of its own, whose other features are empty."""
    fields = {}
    for field, weighted in (("ids", False), ("weighted_ids", True)):
        names = [name for name, spec in tables.specs.items() if spec.weighted == weighted]
        features = {name: (np.full(len(ids), name == wanted), ids if name == wanted else ids[:0]) for name in names}
        weights = np.ones(sum(len(own) for _, own in features.values()), np.float32) if weighted else None
        fields[field] = keyed_ids(features, weights) if features else None
    return Batch(**fields)
