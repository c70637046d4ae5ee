"""Saves a RowStore, and loads it on any number of ranks.

Each owning rank writes a file for each table, which `torch.load` reads:

    records   [rows, words]: each row's weights, then its optimizer state, as in `Layout`
    map       for a dynamic table: each row's key, last use, birth and score, and its clock hand, `hand`
    waiting   the same for the ids that wait for admission, with their count, `seen`
    cache     the same for the cache, whose keys are row numbers
    counts    with a store's first table: the metrics of the batch that was prefetched, if one was
    origin    the save, table and rank that it is from
"""

import hashlib
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from recbench.embeddings.config import TableSpec
from recbench.embeddings.directory import Counts, DynamicDirectory
from recbench.embeddings.id_map import Entries, IdMap
from recbench.embeddings.placements import Cached
from recbench.embeddings.routing import RowOwnership
from recbench.embeddings.store import RowStore
from recbench.errors import UsageError

Saved = dict[str, Any]

_ROWS_COPIED_AT_ONCE = 2**16


def describe(store: RowStore) -> dict[str, Saved]:
    """For each table, what `load` needs to know beside its files. It is the same on every rank."""
    owners = [store.ownership.owners.start, store.ownership.owners.stop]
    return {
        _key(spec): {"step": store.step, "owners": owners, "rows": spec.rows, "form": _form(store)}
        for spec in store.specs
    }


def save(store: RowStore, folder: Path, save_id: str) -> None:
    store.synchronize()
    store.placement.flush()
    store.synchronize()
    if store.ownership.rank not in store.ownership.owners:
        return
    directory, placement, capacity = store.directory, store.placement, store.directory.capacity
    folder.mkdir(parents=True, exist_ok=True)
    for table, spec in enumerate(store.specs):
        saved, used = {}, slice(table * capacity, (table + 1) * capacity)
        if isinstance(directory, DynamicDirectory):
            saved["map"], used = _saved_map(directory.id_map, table), directory.id_map.rows_in_use(table)
            if admission := directory.admission:
                seen = _alone(admission.seen[admission.id_map.rows_in_use(table)])
                saved["waiting"] = _saved_map(admission.id_map, table) | {"seen": seen}
        if isinstance(placement, Cached):
            saved["cache"] = cache = _saved_map(placement.index, table)
            cache["keys"] = cache["keys"] - table * capacity
        counts = store.ahead.counts if store.ahead else store.restored_counts
        pending = [(list(names), values.tolist()) for names, values in counts] if counts and not table else None
        records = _alone(placement.home.records[used])
        path = _file(folder, spec, store.ownership.rank)
        torch.save({**saved, "records": records, "counts": pending, "origin": f"{save_id}/{path.name}"}, path)


def load(store: RowStore, folder: Path, save_id: str, described: dict[str, Saved]) -> None:
    store.synchronize()
    sources = [_Source(store, spec, folder, save_id, described[_key(spec)]) for spec in store.specs]
    directory, capacity = store.directory, store.directory.capacity
    if isinstance(directory, DynamicDirectory):
        _load_maps(directory, sources)
    if directory.capacity != capacity:
        store.place()
    for table, source in enumerate(sources):
        source.copy_records(store.placement.home.records[table * directory.capacity :])
    if isinstance(store.placement, Cached):
        _load_cache(store.placement, sources, directory.capacity)

    store.step, store.ahead, store.restored_counts = sources[0].step, None, None
    if sources[0].same_ownership and (pending := sources[0].files[0]["counts"]):
        store.restored_counts = [
            Counts(tuple(names), torch.tensor(values, device=store.device)) for names, values in pending
        ]
    store.synchronize()


class _Source:
    """The files of one table that may have rows for this rank. They are mapped, not read whole."""

    def __init__(self, store: RowStore, spec: TableSpec, folder: Path, save_id: str, described: Saved) -> None:
        if described["form"] != _form(store):
            raise UsageError(f"Table {spec.name!r} was saved as {described['form']}, not {_form(store)}.")
        self.spec, self.step, self._ownership = spec, described["step"], store.ownership
        self.shrunk = spec.rows < described["rows"]
        if not spec.table.dynamic and spec.rows != described["rows"]:
            raise UsageError(f"Table {spec.name!r} was saved with {described['rows']:,} rows, not {spec.rows:,}.")
        owners, rank = range(*described["owners"]), store.ownership.rank
        self.same_ownership = owners == store.ownership.owners and rank in owners
        self._savers = [RowOwnership(owners, saver) for saver in ([rank] if self.same_ownership else owners)]
        self.files = [_read(_file(folder, spec, saver.rank), save_id) for saver in self._savers]

    def own(self, part: str, column: str) -> Tensor:
        """A column of a saved map, for the keys that are now this rank's."""
        return torch.cat([saved[part][column][self._mine(saved[part]["keys"])] for saved in self.files])

    def entries(self, part: str) -> Entries:
        return Entries(*(self.own(part, column) for column in Entries._fields))

    def clock_hand(self, part: str) -> int:
        return self.files[0][part]["hand"] if self.same_ownership else 0

    def copy_records(self, target: Tensor) -> None:
        filled = 0
        for saver, saved in zip(self._savers, self.files, strict=True):
            records, dynamic = saved["records"], "map" in saved
            ids = saved["map"]["keys"] if dynamic else saver.static_ids(torch.arange(len(records)))
            mine = self._mine(ids) if dynamic else self._mine(ids) & (ids < self.spec.rows)
            for at in mine.nonzero()[:, 0].split(_ROWS_COPIED_AT_ONCE):
                rows = torch.arange(filled, filled + len(at)) if dynamic else self._ownership.static_rows(ids[at])
                target[rows] = records[at].to(target.device)
                filled += len(at)

    def _mine(self, ids: Tensor) -> Tensor:
        return self._ownership.owner_of(ids, self.spec.table.dynamic) == self._ownership.rank


def _load_maps(directory: DynamicDirectory, sources: list[_Source]) -> None:
    """Hashing does not split a full table exactly evenly. A rank that gets more than its share grows to hold it."""
    tables = [source.entries("map") for source in sources]
    for source, entries in zip(sources, tables, strict=True):
        if source.shrunk and len(entries.keys) > directory.capacity:
            raise UsageError(
                f"Table {source.spec.name!r} has {len(entries.keys):,} ids for the {directory.capacity:,} rows of "
                f"this rank. Raise {source.spec.rows_setting}."
            )
    directory.id_map.restore(tables, [source.clock_hand("map") for source in sources])
    directory.recount(sources[0].step)
    if admission := directory.admission:
        admission.restore(
            [source.entries("waiting") for source in sources],
            [source.clock_hand("waiting") for source in sources],
            [source.own("waiting", "seen") for source in sources],
        )


def _load_cache(placement: Cached, sources: list[_Source], capacity: int) -> None:
    """It starts empty unless the rank has the same rows as before, and the cache has room for what it held."""
    tables, clock_hands = [], []
    for table, source in enumerate(sources):
        saved = source.files[0].get("cache") if source.same_ownership else None
        if saved and len(saved["keys"]) <= placement.index.capacity:
            tables.append(Entries(saved["keys"] + table * capacity, *(saved[name] for name in Entries._fields[1:])))
            clock_hands.append(saved["hand"])
        else:
            tables.append(Entries(*(column[:0] for column in placement.index.entries(table))))
            clock_hands.append(0)
    placement.index.restore(tables, clock_hands)
    placement.reload()


def _read(path: Path, save_id: str) -> Saved:
    try:
        with zipfile.ZipFile(path) as archive:  # torch.save writes checksums, but torch.load ignores them.
            if archive.testzip():
                raise zipfile.BadZipFile("a checksum is wrong")
        saved = torch.load(path, mmap=True, weights_only=True)
    except (OSError, RuntimeError, pickle.UnpicklingError, zipfile.BadZipFile) as error:
        raise UsageError(f"{path} is missing or damaged: {error}") from None
    if saved.get("origin") != f"{save_id}/{path.name}":
        raise UsageError(f"{path} is from another checkpoint, table or rank.")
    return saved


def _saved_map(id_map: IdMap, table: int) -> Saved:
    columns = {name: _alone(values) for name, values in id_map.entries(table)._asdict().items()}
    return columns | {"hand": id_map.clock_hand(table)}


def _alone(view: Tensor) -> Tensor:
    """On the host, in a storage of its own size: torch.save writes all that is behind a view."""
    return torch.from_numpy(view.cpu().numpy())


def _form(store: RowStore) -> str:
    return store.spec.form(store.optimizer)


def _key(spec: TableSpec) -> str:
    return spec.name if spec.dim == spec.table.dim else f"{spec.name}[{spec.columns.start}:{spec.columns.stop}]"


def _file(folder: Path, spec: TableSpec, rank: int) -> Path:
    # The digest tells apart names that a file system would not: by case, or by their ends.
    digest = hashlib.blake2b(_key(spec).encode(), digest_size=4).hexdigest()
    return folder / f"{spec.name[:40]}-{digest}.rank{rank}.pt"
