"""A dynamic table as entries of `state_dict()`, which load on any number of ranks.

An entry has an element for each row of the table's capacity, used or not, so its shape is the same in every job, as
`torch.distributed.checkpoint` needs. Each rank writes its own rows as one shard. Where a row lies in the entry means
nothing to a job that loads it: it goes to the rank that owns its id there.

    weight, optimizer_state         the rows. SGD has no state
    held                            whether the row is in use
    keys, last_used, born, scores   its id, and what eviction goes by
    hand                            1 at each rank's clock hand
    waiting_held, waiting_keys ...  the same for the ids that wait for admission, with their count, `waiting_seen`
    step, form                      two small tensors that all ranks have: the lookups so far, and `TableSpec.form`
"""

import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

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

from recbench.embeddings.config import TableOptimizer, TableSpec
from recbench.embeddings.directory import DynamicDirectory
from recbench.embeddings.id_map import Entries, IdMap
from recbench.embeddings.routing import RowOwnership
from recbench.embeddings.store import RowStore
from recbench.errors import UsageError

TableState = dict[str, Tensor]

_MAP_COLUMNS = ("held", *Entries._fields, "hand")
_WAITING = "waiting_"
_FORM_BYTES = 256
_BYTES_MOVED_AT_ONCE = 2**26


class Ranks(NamedTuple):
    """Those that a collection's tables are spread over."""

    group: Any = None
    """None if there is only one."""

    @property
    def size(self) -> int:
        return self.group.size() if self.group else 1

    @property
    def own(self) -> int:
        return self.group.rank() if self.group else 0

    @property
    def ownership(self) -> RowOwnership:
        return RowOwnership(range(self.size), self.own)

    def owner_of(self, ids: Tensor) -> Tensor:
        return self.ownership.owner_of(ids, dynamic=True)


class Shares(NamedTuple):
    """How many of a table's rows, and of its waiting rows, each rank has."""

    rows: list[int]
    waiting: list[int]

    @classmethod
    def even(cls, spec: TableSpec, ranks: int) -> "Shares":
        return cls._for(spec, [0] * ranks, [0] * ranks)

    @classmethod
    def _for(cls, spec: TableSpec, held: list[int], waiting: list[int]) -> "Shares":
        return cls(
            _share_out(spec.rows, held, spec.name, spec.rows_setting),
            _share_out(spec.waiting_rows, waiting, spec.name, "waiting_rows") if spec.waiting_rows else waiting,
        )


def _share_out(total: int, held: list[int], table: str, setting: str) -> list[int]:
    """Hashing does not split a full table exactly evenly. A rank with more ids than its share gets the others' room."""
    if (needed := sum(max(count, 1) for count in held)) > total:
        raise UsageError(
            f"Table {table!r} needs {needed:,} rows for {sum(held):,} ids on {len(held)} rank(s), but has {total:,}. "
            f"Raise {setting}."
        )
    chunk = -(-total // len(held))
    even = [min(chunk, total - rank * chunk) for rank in range(len(held))]  # The split that torch's gathers assume.
    if all(share >= max(count, 1) for share, count in zip(even, held, strict=True)):
        return even
    level = bisect_right(range(total + 1), total, key=lambda level: sum(max(count, level) for count in held)) - 1
    shares = [max(count, level) for count in held]
    for rank in [rank for rank, share in enumerate(shares) if share == level][: total - sum(shares)]:
        shares[rank] += 1
    return shares


def entry_names(spec: TableSpec, optimizer: TableOptimizer) -> list[str]:
    state = [] if optimizer.name == "sgd" else ["optimizer_state"]
    waiting = [_WAITING + column for column in (*_MAP_COLUMNS, "seen")] if spec.waiting_rows else []
    return ["weight", *state, *_MAP_COLUMNS, *waiting, "step", "form"]


def export(store: RowStore, shares: Shares, ranks: Ranks) -> list[TableState]:
    """A copy of each table, in host memory. No rank waits for another."""
    store.synchronize()
    store.placement.flush()
    store.synchronize()
    directory, home, tables = store.directory, store.placement.home, []
    assert isinstance(directory, DynamicDirectory)
    for table, spec in enumerate(store.specs):
        used = directory.id_map.rows_in_use(table)
        columns = {"weight": home.weights[used], "optimizer_state": home.state[used]}
        columns |= _map_columns(directory.id_map, table)
        if admission := directory.admission:
            seen = admission.seen[admission.id_map.rows_in_use(table)]
            waiting = _map_columns(admission.id_map, table) | {"seen": seen}
            columns |= {_WAITING + name: values for name, values in waiting.items()}
        *names, _, _ = entry_names(spec, store.optimizer)
        state = {
            name: _as_shard(columns[name], shares.waiting if name.startswith(_WAITING) else shares.rows, ranks)
            for name in names
        }
        tables.append(state | {"step": torch.tensor(store.step), "form": _encoded(spec.form(store.optimizer))})
    return tables


def _map_columns(id_map: IdMap, table: int) -> TableState:
    entries = id_map.entries(table)
    hand = torch.arange(len(entries.keys)) == id_map.clock_hand(table)
    return {"held": torch.ones_like(hand), **entries._asdict(), "hand": hand.byte()}


def _as_shard(used: Tensor, shares: list[int], ranks: Ranks) -> Tensor:
    """The rows in use, and then zeros for the rest of the rank's share."""
    width = list(used.shape[1:])
    local = torch.zeros(shares[ranks.own], *width, dtype=used.dtype)
    for start in range(0, len(used), step := _rows_at_once(used)):  # A strided copy is first packed on the device.
        local[: len(used)][start : start + step] = used[start : start + step]
    if not ranks.group:
        return local
    shards = [
        ShardMetadata([end - rows] + [0] * len(width), [rows, *width], f"rank:{rank}/cpu")
        for rank, rows, end in zip(dist.get_process_group_ranks(ranks.group), shares, accumulate(shares), strict=True)
    ]
    whole = ShardedTensorMetadata(shards, torch.Size([sum(shares), *width]), TensorProperties(local.dtype))
    return ShardedTensor._init_from_local_shards_and_global_metadata(
        [Shard(local, shards[ranks.own])], whole, process_group=ranks.group
    )


class LentEntries:
    """Notices writes to what `state_dict` gave out. They would load any other module, so a user may stop there."""

    def __init__(self) -> None:
        self._watched: list[tuple[weakref.ref[Tensor], Tensor, object]] = []

    def add(self, state: TableState) -> None:
        for entry in state["weight"], state["step"]:
            lent = entry.local_tensor() if isinstance(entry, ShardedTensor) else entry
            alias = lent.detach()
            if alias.dim():
                alias.data = lent.new_empty(0)  # It still counts the entry's writes, but lets its memory go.
            self._watched.append((weakref.ref(lent), alias, self._mark(alias)))

    def check_unchanged(self) -> None:
        if any(self._mark(alias) != mark for _, alias, mark in self._watched):
            raise UsageError(
                "The entries of state_dict() were loaded or changed in place, but those of dynamic tables are copies. "
                "Pass that dict to load_state_dict() too."
            )
        self._watched = [each for each in self._watched if each[0]() is not None]

    @staticmethod
    def _mark(alias: Tensor) -> object:
        return alias._version, alias.tolist()  # A write through `.data` is not counted, but shows in the step.


class SavedTable:
    """One table's entries, checked and ready for `restore`. If they are sharded, all ranks must load together."""

    def __init__(
        self, spec: TableSpec, optimizer: TableOptimizer, state: TableState, ranks: Ranks, device: torch.device
    ) -> None:
        if "form" in state and not torch.equal(state["form"].cpu(), _encoded(spec.form(optimizer))):
            saved = bytes(state["form"].tolist()).rstrip(b"\0").decode(errors="replace")
            raise UsageError(f"Table {spec.name!r} was saved as {saved}, not {spec.form(optimizer)}.")
        if absent := [name for name in entry_names(spec, optimizer) if name not in state]:
            raise UsageError(
                f"The state of table {spec.name!r} lacks {', '.join(absent)}. A dynamic table loads only as a whole, "
                "on every rank, and only from a dynamic table."
            )
        self.step = int(state["step"])
        self.rows = _SavedMap(spec.name, state, "", ranks, device)
        self.waiting = _SavedMap(spec.name, state, _WAITING, ranks, device) if spec.waiting_rows else None
        self.shares = Shares._for(spec, self.rows.held, self.waiting.held if self.waiting else [0] * ranks.size)


def restore(store: RowStore, tables: list[SavedTable]) -> None:
    """Into a new store, which has the tables' shares. Its cache starts empty."""
    directory, home = store.directory, store.placement.home
    assert isinstance(directory, DynamicDirectory)
    store.step = tables[0].step
    directory.id_map.restore([each.rows.entries() for each in tables], [each.rows.clock_hand() for each in tables])
    directory.recount(store.step)
    for table, saved in enumerate(tables):
        used = directory.id_map.rows_in_use(table)
        saved.rows.fill(home.weights[used], "weight")
        if store.layout.state_words:
            saved.rows.fill(home.state[used], "optimizer_state")
    if directory.admission:
        waiting = [each.waiting for each in tables if each.waiting]
        directory.admission.restore(
            [each.entries() for each in waiting],
            [each.clock_hand() for each in waiting],
            [each.column("seen") for each in waiting],
        )
    store.synchronize()


class Transfer:
    """Brings saved rows to the ranks that own them now. They keep their order.

    With a `group`, each rank has a part of them, and all take each step together. Without one, each has them all.
    """

    def __init__(self, rows: Tensor, owners: Tensor, own: int, ranks: int, group: Any, device: torch.device) -> None:
        self._own, self._group, self._device = own, group, device
        counts = torch.bincount(owners, minlength=ranks)
        self._bound_for = rows[owners.argsort(stable=True)].split(counts.tolist())
        self._counts = counts[None]
        """[sender, owner]"""
        if group:
            gathered = [torch.empty_like(counts, device=device) for _ in range(ranks)]
            dist.all_gather(gathered, counts.to(device), group=group)
            self._counts = torch.stack(gathered).cpu()
        self.held: list[int] = self._counts.sum(dim=0).tolist()
        """How many rows each rank gets."""

    def moved(self, source: Tensor) -> Tensor:
        values = torch.empty(self.held[self._own], dtype=source.dtype)
        self.fill(values, source.__getitem__)
        return values

    def fill(self, target: Tensor, take: Callable[[Tensor], Tensor]) -> None:
        for place, part in self.arrivals(take):
            target[place].copy_(part)

    def arrivals(self, take: Callable[[Tensor], Tensor]) -> Iterator[tuple[slice, Tensor]]:
        """This rank's rows, and their places. In rounds, as they may be far more than the device has room for."""
        arriving = self._counts[:, self._own].tolist()
        firsts = list(accumulate(arriving, initial=0))
        step = max(1, _rows_at_once(take(torch.arange(0))) // len(arriving))
        for start in range(0, int(self._counts.max()), step):
            sizes = [min(step, max(count - start, 0)) for count in arriving]
            picked = [rows[start : start + step] for rows in self._bound_for]
            if self._group:
                sent = take(torch.cat(picked)).to(self._device)
                arrived = sent.new_empty(sum(sizes), *sent.shape[1:])
                dist.all_to_all_single(arrived, sent, sizes, list(map(len, picked)), group=self._group)
            else:
                arrived = take(picked[self._own])
            for first, part in zip(firsts, arrived.split(sizes), strict=False):
                yield slice(first + start, first + start + len(part)), part


class _SavedMap:
    """The entries of a table's rows, or of its waiting rows."""

    def __init__(
        self, table: str, state: Mapping[str, Tensor], prefix: str, ranks: Ranks, device: torch.device
    ) -> None:
        self._table, self._state, self._prefix, self._ranks = table, state, prefix, ranks
        group = ranks.group if isinstance(state[prefix + "held"], ShardedTensor) else None
        self._length = len(self._local("held", checked=False))
        in_use = self._local("held").cpu().nonzero()[:, 0]
        owners = ranks.owner_of(self._local("keys").cpu()[in_use])
        self._transfer = Transfer(in_use, owners, ranks.own, ranks.size, group, device)
        self.held = self._transfer.held

    def entries(self) -> Entries:
        return Entries(*map(self.column, Entries._fields))

    def clock_hand(self) -> int:
        """On as many ranks as before, the same rows are evicted next."""
        marked = self.column("hand").nonzero()
        return int(marked[0]) if len(marked) else 0

    def column(self, name: str) -> Tensor:
        return self._transfer.moved(self._local(name))

    def fill(self, target: Tensor, name: str) -> None:
        self._transfer.fill(target, self._local(name).__getitem__)

    def _local(self, name: str, checked: bool = True) -> Tensor:
        entry = self._state[self._prefix + name]
        if isinstance(entry, ShardedTensor):
            if (savers := len(entry.metadata().shards_metadata)) != self._ranks.size:
                raise UsageError(
                    f"Table {self._table!r} is on {self._ranks.size} rank(s), but this is one part in {savers} of its "
                    "state. To change the ranks, save and load with torch.distributed.checkpoint."
                )
            entry = entry.local_tensor()
        if checked and len(entry) != self._length:
            raise UsageError(f"{self._prefix}{name} of table {self._table!r} is not from the same state as the rest.")
        return entry.detach()


def _rows_at_once(rows: Tensor) -> int:
    return max(1, _BYTES_MOVED_AT_ONCE // (rows.shape[1:].numel() * rows.element_size()))


def _encoded(form: str) -> Tensor:
    return torch.tensor(list(form.encode()[:_FORM_BYTES].ljust(_FORM_BYTES, b"\0")), dtype=torch.uint8)
