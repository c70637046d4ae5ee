"""Sharded checkpoints, with what Lightning's checkpoints lack for a run to go on exactly where it stopped.

A checkpoint is a folder. `trainer.pt` holds what every rank has a copy of: Lightning's state, and the dense
weights with their optimizer. `tables/` is a torch.distributed.checkpoint of the static tables on the device, and
`stores/` has each rank's part of the dynamic and offloaded ones. Since format 2, a model that was trained on a log has
its raw ids in `vocabulary/`.
"""

import pickle
import shutil
import uuid
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.futures import Future

from recbench.data.vocabulary import Vocabulary
from recbench.embeddings import Tables, snapshots
from recbench.embeddings.state_dicts import Ranks
from recbench.embeddings.store import RowStore
from recbench.errors import UsageError
from recbench.parallel.mesh import raising_on_all_ranks

FORMAT_VERSION = 2

RandomState = dict[str, Tensor]
"""By the type of device."""


def save(path: Path, checkpoint: dict[str, Any], tables: Tables, vocabulary: Vocabulary | None = None) -> None:
    """An existing checkpoint at `path` is replaced only once the new one is whole."""
    if path.is_dir() and any(path.iterdir()) and not (path / "trainer.pt").exists():
        raise UsageError(f"{path} is a folder with other files in it. Save the checkpoint under another name.")
    draft, previous = path.with_name(f"{path.name}.draft"), path.with_name(f"{path.name}.previous")
    _for_each_store(tables, RowStore.synchronize)
    with _on_all_ranks():
        if dist.get_rank() == 0:
            _remove(draft)
            draft.mkdir(parents=True)
            if vocabulary:
                vocabulary.save(draft / "vocabulary")
    if state := tables.sharded_state():
        dcp.save(state, checkpoint_id=draft / "tables")
    dist.broadcast_object_list(save_id := [uuid.uuid4().hex])
    _for_each_store(tables, lambda store: snapshots.save(store, draft / "stores", save_id[0]))
    if dist.get_rank() == 0:
        layout = {
            "format_version": FORMAT_VERSION,
            "ranks": dist.get_world_size(),
            "stored": _stored(tables),
            "save_id": save_id[0],
            "vocabulary": vocabulary is not None,
        }
        torch.save({**checkpoint, "recbench": layout}, draft / "trainer.pt")
        if path.exists():
            _remove(previous)
            path.rename(previous)
        draft.rename(path)
        _remove(previous)


def load(path: Path, tables: Tables, weights_only: bool) -> dict[str, Any]:
    """Fills the tables in place, and returns the rest."""
    check_exists(path)
    try:
        checkpoint = torch.load(path / "trainer.pt", map_location="cpu", weights_only=weights_only)
    except (OSError, EOFError, RuntimeError, pickle.UnpicklingError) as error:
        raise UsageError(f"Cannot read {path / 'trainer.pt'}, which may be damaged: {error!r}") from None
    layout = checkpoint["recbench"]
    if layout["format_version"] > FORMAT_VERSION:
        raise UsageError(f"{path} was written by a newer recbench. Upgrade to read it.")
    if layout.get("vocabulary") and not has_vocabulary(path):
        raise UsageError(f"{path} has lost its folder `vocabulary`, without which its rows stand for no ids.")
    stored, wanted = layout.get("stored", {}), _stored(tables)
    if stored.keys() != wanted.keys():
        raise UsageError(
            f"The dynamic and offloaded tables of {path} are {sorted(stored)}, not {sorted(wanted)}. "
            "Match them in model.tables. Every table counts as one of those under Adam on a CPU, "
            "and with a trainer.accumulate_grad_batches above 1."
        )
    try:
        if state := tables.sharded_state():
            dcp.load(state, storage_reader=_PartReader(path / "tables"))
        ranks = Ranks(dist.group.WORLD if dist.get_world_size() > 1 else None)
        for store in tables.stores():
            with _on_all_ranks():
                snapshots.load(store, path / "stores", layout["save_id"], stored, ranks, _on_all_ranks)
    except (dcp.CheckpointException, UsageError) as error:
        cause = error if isinstance(error, UsageError) else next(iter(error.failures.values()))[0]
        detail = str(cause) or f"Or a file is damaged: {cause!r}"
        raise UsageError(f"Cannot load the tables of {path}. Use the config that made it. {detail}") from None
    tables.set_optimizer_step(checkpoint["global_step"])
    return checkpoint


def has_vocabulary(path: Path) -> bool:
    return (path / "vocabulary").is_dir()


def read_vocabulary(path: Path) -> Vocabulary | None:
    """Ahead of the rest, as the tables' sizes follow from it."""
    check_exists(path)
    try:
        return Vocabulary.load(path / "vocabulary") if has_vocabulary(path) else None
    except (OSError, ValueError, KeyError) as error:
        raise UsageError(f"Cannot read {path / 'vocabulary'}, which may be damaged: {error!r}") from None


class _PartReader(dcp.FileSystemReader):
    """Of a saved shard that is now split over ranks, it reads only this rank's rows. Torch's own reads it whole."""

    def set_up_storage_reader(self, metadata: dcp.Metadata, *args: Any, **kwargs: Any) -> None:
        super().set_up_storage_reader(metadata, *args, **kwargs)
        self._saved: dict[str, Any] = metadata.state_dict_metadata

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        whole = []
        for item in plan.items:
            saved = self._saved[item.storage_index.fqn]
            shape = next(chunk.sizes for chunk in saved.chunks if chunk.offsets == item.storage_index.offset)
            if item.lengths[:1] == shape[:1]:
                whole.append(item)
                continue
            rows = self._read_rows(item, torch.empty(item.lengths[0], *shape[1:], dtype=saved.properties.dtype))
            for dim in range(1, len(shape)):
                rows = rows.narrow(dim, item.storage_offsets[dim], item.lengths[dim])
            planner.commit_tensor(item, planner.resolve_tensor(item).detach().copy_(rows))
        return super().read_data(replace(plan, items=whole), planner)

    def _read_rows(self, item: dcp.ReadItem, rows: Tensor) -> Tensor:
        """A shard is what torch.save made of a contiguous tensor."""
        place = self.storage_data[item.storage_index]
        path = Path(self.path, place.relative_path)
        with pa.memory_map(str(path)) as mapped, path.open("rb") as file:
            mapped.seek(place.offset)
            shard = pa.BufferReader(mapped.read_buffer(place.length))  # Newer Pythons refuse a zip amid other bytes.
            with zipfile.ZipFile(shard) as archive:
                (values,) = (member for member in archive.infolist() if member.filename.endswith("/data/0"))
            file.seek(place.offset + snapshots.data_offset(shard, values) + item.storage_offsets[0] * rows[:1].nbytes)
            if file.readinto(rows.view(torch.uint8).numpy().data) < rows.nbytes:
                raise EOFError(f"{place.relative_path} is cut short")
        return rows


def check_exists(path: Path) -> None:
    if not (path / "trainer.pt").is_file():
        raise UsageError(f"{path} is not a checkpoint. Give the folder that holds trainer.pt.")


def random_state(device: torch.device) -> RandomState:
    """This rank's generators, which draw dropout and negatives."""
    state = {"cpu": torch.get_rng_state()}
    if device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device)
    return state


def restore_random_state(states: list[RandomState], device: torch.device) -> None:
    """On another number of ranks, or another kind of device, there is no draw to repeat."""
    if len(states) == dist.get_world_size() and device.type in (state := states[dist.get_rank()]):
        torch.set_rng_state(state["cpu"])
        if device.type == "cuda":
            torch.cuda.set_rng_state(state["cuda"], device)


def reopen_cut_epoch(checkpoint: dict[str, Any], batches_per_epoch: float) -> None:
    """Lightning counts an epoch that `max_steps` or a stop cut short as done, and would skip the rest of it."""
    loop = checkpoint.get("loops", {}).get("fit_loop")
    if loop and 0 < batches_done(checkpoint) < batches_per_epoch:
        for epochs in loop["epoch_progress"].values():
            epochs["processed"] = epochs["completed"] = epochs["started"] - 1


def close_epoch(checkpoint: dict[str, Any]) -> int:
    """Counts the epoch that has begun as done, so that the run goes on with a first batch. Returns the epochs done."""
    loop = checkpoint["loops"]["fit_loop"]
    for epochs in loop["epoch_progress"].values():
        epochs.update(dict.fromkeys(epochs, epochs["started"]))
    for batches in (loop["epoch_loop.batch_progress"], loop["epoch_loop.val_loop.batch_progress"]):
        total = dict.fromkeys(batches["total"], batches["total"]["processed"])
        batches.update(total=total, current=dict.fromkeys(batches["current"], 0), is_last_batch=False)
    return loop["epoch_progress"]["current"]["completed"]


def batches_done(checkpoint: dict[str, Any]) -> int:
    """Of its epoch."""
    return checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]["current"]["processed"]


def _for_each_store(tables: Tables, action: Callable[[RowStore], None]) -> None:
    with _on_all_ranks():
        for store in tables.stores():
            action(store)


@contextmanager
def _on_all_ranks() -> Iterator[None]:
    with raising_on_all_ranks():
        try:
            yield
        except (OSError, RuntimeError) as error:  # Such as a full disk.
            raise UsageError(f"Rank {dist.get_rank()} failed on its part of the checkpoint: {error}") from None


def _stored(tables: Tables) -> dict[str, Any]:
    return {name: table for store in tables.stores() for name, table in snapshots.describe(store).items()}


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
