"""Saves a RowStore, and loads it on any number of ranks.

Each owning rank writes a file for each table, which `torch.load` reads:

    records   [rows, words]: each row's weights, then its optimizer state, as in `Layout`
    map       for a dynamic table: each row's key, last use, birth and score, and its clock hand, `hand`
    waiting   the same for the ids that wait for admission, with their count, `seen`
    cache     the same for the cache, whose keys are row numbers
    counts    with a store's first table: the metrics of the batch that was prefetched, if one was
    origin    the save, table and rank that it is from

With the same owners, each reads its own files. With others, each rank checks and reads an equal part of a table's
files, and sends the rows to their new owners.

A `portable` store has no files here, as its rows go where FBGEMM's would.
"""

import hashlib
import pickle
import struct
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

import torch
import torch.distributed as dist
from torch import Tensor

from recbench.checksums import Part, crc_error
from recbench.embeddings.config import TableSpec
from recbench.embeddings.directory import Counts, DynamicDirectory
from recbench.embeddings.id_map import Entries, IdMap
from recbench.embeddings.placements import Cached
from recbench.embeddings.routing import RowOwnership
from recbench.embeddings.state_dicts import Ranks, Transfer
from recbench.embeddings.store import RowStore
from recbench.errors import UsageError

Saved = dict[str, Any]

_ZIP_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of what lies between it and the data.


def describe(store: RowStore) -> dict[str, Saved]:
    """For each table, what `load` needs to know beside its files. It is the same on every rank."""
    if store.portable:
        return {}
    owners = [store.ownership.owners.start, store.ownership.owners.stop]
    progress = {"step": store.step, "batches_counted": store.batches_counted}
    return {_key(spec): {**progress, "owners": owners, "rows": spec.rows, "form": _form(store)} for spec in store.specs}


def save(store: RowStore, folder: Path, save_id: str) -> None:
    store.synchronize()
    store.placement.flush()
    store.synchronize()
    store.lent = []
    if store.portable or store.ownership.rank not in store.ownership.owners:
        return
    directory, placement = store.directory, store.placement
    folder.mkdir(parents=True, exist_ok=True)
    for table, spec in enumerate(store.specs):
        saved, used = {}, store.rows_of(table)
        if isinstance(directory, DynamicDirectory):
            saved["map"], used = _saved_map(directory.id_map, table), directory.id_map.rows_in_use(table)
            if admission := directory.admission:
                seen = _alone(admission.seen[admission.id_map.rows_in_use(table)])
                saved["waiting"] = _saved_map(admission.id_map, table) | {"seen": seen}
        if isinstance(placement, Cached):
            saved["cache"] = cache = _saved_map(placement.index, table)
            cache["keys"] = cache["keys"] - store.first_rows[table]
        counts = store.ahead.counts if store.ahead else store.restored_counts
        pending = [(list(names), values.tolist()) for names, values in counts] if counts and not table else None
        records = _alone(placement.home.records[used])
        path = _file(folder, spec, store.ownership.rank)
        torch.save({**saved, "records": records, "counts": pending, "origin": f"{save_id}/{path.name}"}, path)


def load(
    store: RowStore,
    folder: Path,
    save_id: str,
    described: dict[str, Saved],
    ranks: Ranks = Ranks(),
    on_all_ranks: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> None:
    """All `ranks` call it together. `on_all_ranks` has them all raise what one does, so that none is left waiting."""
    if store.portable:
        while store.lent:
            store.lent.pop(0)()
        return
    with on_all_ranks():
        store.synchronize()
        sources = [_Source(store, spec, folder, described[_key(spec)], ranks) for spec in store.specs]
        errors = {member: error for source in sources for member, error in source.crc_errors() if error}
    _require_sound(errors, folder, ranks)
    with on_all_ranks():
        for source in sources:
            source.open(save_id)
    for source in sources:
        source.exchange_ids()
    directory, capacities = store.directory, store.directory.capacities
    with on_all_ranks():
        if isinstance(directory, DynamicDirectory):
            _load_maps(directory, sources)
        if directory.capacities != capacities:
            store.place()
    for table, source in enumerate(sources):
        source.copy_records(store.placement.home.records[store.rows_of(table)])
    if isinstance(store.placement, Cached):
        _load_cache(store.placement, sources, store.first_rows)

    store.resume_at(sources[0].step, described[_key(store.spec)].get("batches_counted", 0))
    store.restored_counts = [counts for source in sources for counts in source.pending_counts()] or None
    store.synchronize()


class _Source:
    """This rank's part of one table's files. They are mapped, not read whole."""

    def __init__(self, store: RowStore, spec: TableSpec, folder: Path, described: Saved, ranks: Ranks) -> None:
        if described["form"] != _form(store):
            raise UsageError(f"Table {spec.name!r} was saved as {described['form']}, not {_form(store)}.")
        self.spec, self.step, self._store, self._folder = spec, described["step"], store, folder
        self.shrunk = spec.rows < described["rows"]
        if not spec.table.dynamic and spec.rows != described["rows"]:
            raise UsageError(f"Table {spec.name!r} was saved with {described['rows']:,} rows, not {spec.rows:,}.")
        self._savers, rank = range(*described["owners"]), store.ownership.rank
        self._same_owners = self._savers == store.ownership.owners
        self._group = None if self._same_owners else ranks.group
        if self._same_owners:
            self._parts = {rank: Part()} if rank in self._savers else {}
        else:
            self._parts = _parts_for(self._savers, ranks)
        self._files: dict[int, Saved] = {}
        self.maps: dict[str, dict[str, Tensor]] = {}
        """The columns of `map` and `waiting`, for the keys that are now this rank's."""

    def crc_errors(self) -> Iterator[tuple[tuple[str, str], int]]:
        """For each member of each file. torch.save writes checksums, but torch.load ignores them."""
        for saver, part in self._parts.items():
            path = _file(self._folder, self.spec, saver)
            with _reading(path), path.open("rb") as file, zipfile.ZipFile(file) as archive:
                for member in archive.infolist():
                    error = crc_error(file, data_offset(file, member), member.file_size, member.CRC, part)
                    yield (path.name, member.filename), error

    def open(self, save_id: str) -> None:
        for saver in self._parts:
            with _reading(path := _file(self._folder, self.spec, saver)):
                self._files[saver] = saved = torch.load(path, mmap=True, weights_only=True)
            if saved.get("origin") != f"{save_id}/{path.name}":
                raise UsageError(f"{path} is from another checkpoint, table or rank.")

    @property
    def own_file(self) -> Saved:
        """Empty unless this rank has the same rows as before."""
        return self._files.get(self._store.ownership.rank, {}) if self._same_owners else {}

    def pending_counts(self) -> Iterator[Counts]:
        for names, values in self.own_file.get("counts") or ():
            # Files from when a store had only one entry leave it out of the names.
            whole = tuple(name if "/" in name else self.spec.metric_prefix + name for name in names)
            yield Counts(whole, torch.tensor(values, device=self._store.device))

    def exchange_ids(self) -> None:
        if not self.spec.table.dynamic:
            self._rows = self._transfer(ids := _joined(list(map(self._static_ids, self._parts))))
            self._static_rows = self._store.ownership.static_rows(self._rows.moved(ids))
            return
        self._rows = self._exchange_map("map", Entries._fields)
        if self.spec.waiting_rows:
            self._exchange_map("waiting", (*Entries._fields, "seen"))

    def entries(self, part: str) -> Entries:
        return Entries(*(self.maps[part][column] for column in Entries._fields))

    def clock_hand(self, part: str) -> int:
        return self.own_file[part]["hand"] if self.own_file else 0

    def copy_records(self, target: Tensor) -> None:
        pieces = [self._piece(saver, saved["records"]) for saver, saved in self._files.items()]

        def take(rows: Tensor) -> Tensor:
            taken, first = torch.empty(len(rows), target.shape[1], dtype=target.dtype), 0
            for piece in pieces:
                inside = (rows >= first) & (rows < first + len(piece))
                if inside.all():
                    return piece[rows - first]
                taken[inside] = piece[rows[inside] - first]
                first += len(piece)
            return taken

        for place, records in self._rows.arrivals(take):
            target[place if self.spec.table.dynamic else self._static_rows[place]] = records.to(target.device)

    def _piece(self, saver: int, column: Tensor) -> Tensor:
        return column[self._parts[saver].of(len(column))]

    def _static_ids(self, saver: int) -> Tensor:
        rows = self._parts[saver].of(len(self._files[saver]["records"]))
        return RowOwnership(self._savers, saver).static_ids(torch.arange(rows.start, rows.stop))

    def _exchange_map(self, part: str, names: tuple[str, ...]) -> Transfer:
        columns = {
            name: _joined([self._piece(saver, saved[part][name]) for saver, saved in self._files.items()])
            for name in names
        }
        transfer = self._transfer(columns["keys"])
        self.maps[part] = {name: transfer.moved(column) for name, column in columns.items()}
        return transfer

    def _transfer(self, ids: Tensor) -> Transfer:
        ownership, dynamic = self._store.ownership, self.spec.table.dynamic
        rows = torch.arange(len(ids)) if dynamic else (ids < self.spec.rows).nonzero()[:, 0]
        ranks = self._group.size() if self._group else max(ownership.owners.stop, ownership.rank + 1)
        owners = ownership.owner_of(ids[rows], dynamic)
        return Transfer(rows, owners, ownership.rank, ranks, self._group, self._store.device)


def _parts_for(savers: range, ranks: Ranks) -> dict[int, Part]:
    """With the savers' files end to end, this rank's equal share."""
    start, stop = ranks.own * len(savers), (ranks.own + 1) * len(savers)
    parts = {
        saver: Part(max(start - place * ranks.size, 0), min(stop - place * ranks.size, ranks.size), ranks.size)
        for place, saver in enumerate(savers)
    }
    return {saver: part for saver, part in parts.items() if part.start < part.stop}


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if parts else torch.arange(0)


def _require_sound(own: dict[tuple[str, str], int], folder: Path, ranks: Ranks) -> None:
    gathered = [own] * ranks.size
    if ranks.group:
        dist.all_gather_object(gathered, own, ranks.group)
    totals: defaultdict[tuple[str, str], int] = defaultdict(int)
    for errors in gathered:
        for member, error in errors.items():
            totals[member] ^= error
    if damaged := [name for (name, _), error in totals.items() if error]:
        raise UsageError(f"{folder / damaged[0]} is damaged: a checksum is wrong.")


def _load_maps(directory: DynamicDirectory, sources: list[_Source]) -> None:
    """Hashing does not split a full table exactly evenly. A rank that gets more than its share grows to hold it."""
    tables = [source.entries("map") for source in sources]
    for source, entries, capacity in zip(sources, tables, directory.capacities, strict=True):
        if source.shrunk and len(entries.keys) > capacity:
            raise UsageError(
                f"Table {source.spec.name!r} has {len(entries.keys):,} ids for the {capacity:,} rows of "
                f"this rank. Raise {source.spec.rows_setting}."
            )
    directory.id_map.restore(tables, [source.clock_hand("map") for source in sources])
    directory.recount(sources[0].step)
    if admission := directory.admission:
        admission.restore(
            [source.entries("waiting") for source in sources],
            [source.clock_hand("waiting") for source in sources],
            [source.maps["waiting"]["seen"] for source in sources],
        )


def _load_cache(placement: Cached, sources: list[_Source], first_rows: list[int]) -> None:
    """It starts empty unless the rank has the same rows as before, and the cache has room for what it held."""
    tables, clock_hands = [], []
    for table, source in enumerate(sources):
        saved = source.own_file.get("cache")
        if saved and len(saved["keys"]) <= placement.index.capacities[table]:
            tables.append(Entries(saved["keys"] + first_rows[table], *(saved[name] for name in Entries._fields[1:])))
            clock_hands.append(saved["hand"])
        else:
            tables.append(Entries(*(column[:0] for column in placement.index.entries(table))))
            clock_hands.append(0)
    placement.index.restore(tables, clock_hands)
    placement.reload()


def data_offset(file: IO[bytes], member: zipfile.ZipInfo) -> int:
    """Where its bytes lie in a file of torch.save, which is a zip without compression."""
    file.seek(member.header_offset)
    return member.header_offset + _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size)))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, ValueError, struct.error, pickle.UnpicklingError, zipfile.BadZipFile) as error:
        raise UsageError(f"{path} is missing or damaged: {error}") from None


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
