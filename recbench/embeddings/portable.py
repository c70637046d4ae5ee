"""Static tables in a checkpoint as FBGEMM's are, so that it loads under either `table_kernels`.

TorchRec saves blocks of consecutive rows. A store deals its rows out over the ranks, which first exchange them.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed._shard.sharded_tensor import (
    Shard,
    ShardedTensor,
    ShardedTensorMetadata,
    ShardMetadata,
    TensorProperties,
)

from recbench.embeddings.config import TableSpec
from recbench.embeddings.state_dicts import Transfer
from recbench.embeddings.store import RowStore
from recbench.kernels.tables.arguments import Rows


class _Part(NamedTuple):
    """A table, or one of its column slices."""

    store: RowStore
    table: int

    @property
    def spec(self) -> TableSpec:
        return self.store.specs[self.table]

    @property
    def rows(self) -> Rows:
        return Rows(self.store.layout, self.store.placement.home.records[self.store.rows_of(self.table)])

    @property
    def block_size(self) -> int:
        return -(-self.spec.rows // len(self.store.ownership.owners))

    def block_of(self, rank: int) -> range:
        """The ids that a rank saves."""
        owners = self.store.ownership.owners
        first = (rank - owners.start) * self.block_size if rank in owners else self.spec.rows
        return range(self.spec.rows)[first : first + self.block_size]

    def transfer(self, rows: Tensor, ranks: Tensor) -> Transfer:
        size = dist.get_world_size()
        return Transfer(rows, ranks, dist.get_rank(), size, dist.group.WORLD if size > 1 else None, self.store.device)


def lend(stores: list[RowStore]) -> dict[str, Tensor]:
    """Under TorchRec's names. What is loaded into them is in a store once its `lent` have all been called."""
    entries: dict[str, Tensor] = {}
    shards, own = defaultdict[str, list[ShardMetadata]](list), defaultdict[str, list[Shard]](list)
    dtypes = {}
    for store in stores:
        store.lent = []
        for part in (_Part(store, table) for table in range(len(store.specs))):
            spec = part.spec
            if dist.get_world_size() == 1 and spec.dim == spec.table.dim:
                entries |= {f"{spec.name}.{name}": values for name, values in _columns(part.rows).items()}
                continue
            block = _own_block(part)
            store.lent.append(partial(_take_back, part, block))
            for name, values in block.items():
                key = f"{spec.name}.{name}"
                dtypes[key] = values.dtype
                for rank, place in _places(part, values.dim()):
                    shards[key].append(place)
                    own[key] += [Shard(values, place)] if rank == dist.get_rank() else []
    for key, places in shards.items():
        ends = [map(sum, zip(place.shard_offsets, place.shard_sizes, strict=True)) for place in places]
        size = torch.Size(map(max, zip(*ends, strict=True)))
        whole = ShardedTensorMetadata(places, size, TensorProperties(dtypes[key]))
        entries[key] = ShardedTensor._init_from_local_shards_and_global_metadata(own[key], whole)
    return entries


def _columns(rows: Rows) -> dict[str, Tensor]:
    """Views of the records."""
    state = {"momentum1": rows.state} if rows.layout.state_words else {}
    if rows.layout.optimizer == "rowwise_adagrad":
        state = {"momentum1": rows.state[:, 0]}
    if rows.layout.optimizer == "adam":
        state = dict(zip(("momentum1", "exp_avg_sq"), rows.state.tensor_split(2, dim=1), strict=True))
    return {"weight": rows.weights, **state}


def _places(part: _Part, dims: int) -> Iterator[tuple[int, ShardMetadata]]:
    """Of each rank's block in a whole entry. A state with one value for each row has the slices end to end."""
    spec = part.spec
    for rank in part.store.ownership.owners:
        if ids := part.block_of(rank):
            corner = [ids.start, spec.columns.start]
            if dims == 1:
                corner = [spec.columns.start // spec.dim * spec.rows + ids.start]
            yield rank, ShardMetadata(corner, [len(ids), spec.dim][:dims], f"rank:{rank}/cpu")


def _own_block(part: _Part) -> dict[str, Tensor]:
    """A copy in host memory."""
    ownership, wanted = part.store.ownership, part.block_of(dist.get_rank())
    ids = ownership.static_ids(torch.arange(len(part.rows.records) * (ownership.rank in ownership.owners)))
    held = (ids < part.spec.rows).nonzero()[:, 0]
    transfer = part.transfer(held, ownership.owners.start + ids[held] // part.block_size)
    places, block = transfer.moved(ids) - wanted.start, {}
    for name, column in _columns(part.rows).items():
        block[name] = torch.empty(len(wanted), *column.shape[1:], dtype=column.dtype)
        for arrived, values in transfer.arrivals(column.__getitem__):
            block[name][places[arrived]] = values.cpu()
    return block


def _take_back(part: _Part, block: dict[str, Tensor]) -> None:
    ownership, places = part.store.ownership, torch.arange(len(block["weight"]))
    ids = places + part.block_of(dist.get_rank()).start
    transfer = part.transfer(places, ownership.owner_of(ids, dynamic=False))
    rows = ownership.static_rows(transfer.moved(ids))
    for name, column in _columns(part.rows).items():
        for arrived, values in transfer.arrivals(block[name].__getitem__):
            column[rows[arrived]] = values.to(column.device)
