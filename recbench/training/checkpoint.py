"""Sharded checkpoints.

A checkpoint is a folder. `trainer.pt` holds what every rank has a copy of: Lightning's state, and the dense
weights with their optimizer. `tables/` is a torch.distributed.checkpoint, to which each rank writes its shards.
"""

import shutil
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from recbench.embeddings import Tables
from recbench.errors import UsageError
from recbench.records import FORMAT_VERSION


def save(path: Path, checkpoint: dict[str, Any], tables: Tables) -> None:
    """An existing checkpoint at `path` is replaced only once the new one is whole."""
    if path.is_dir() and any(path.iterdir()) and not (path / "trainer.pt").exists():
        raise UsageError(f"{path} is a folder with other files in it. Save the checkpoint under another name.")
    draft, previous = path.with_name(f"{path.name}.draft"), path.with_name(f"{path.name}.previous")
    if dist.get_rank() == 0:
        _remove(draft)
    dist.barrier()
    dcp.save(_table_state(tables), checkpoint_id=draft / "tables")
    if dist.get_rank() == 0:
        layout = {
            "format_version": FORMAT_VERSION,
            "ranks": dist.get_world_size(),
            "dynamic": _dynamic(tables),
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
    checkpoint = torch.load(path / "trainer.pt", map_location="cpu", weights_only=weights_only)
    layout = checkpoint["recbench"]
    if layout["format_version"] > FORMAT_VERSION:
        raise UsageError(f"{path} was written by a newer recbench. Upgrade to read it.")
    if layout["dynamic"] != _dynamic(tables):
        raise UsageError(f"The dynamic tables of {path} are {layout['dynamic']}, not {_dynamic(tables)}. Match them.")
    if layout["dynamic"] and layout["ranks"] != dist.get_world_size():
        raise UsageError(f"{path} has dynamic tables, so it loads only on the {layout['ranks']} rank(s) that saved it.")
    try:
        dcp.load(_table_state(tables), checkpoint_id=path / "tables")
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise UsageError(f"Cannot load the tables of {path}. Use the config that made it. {cause}") from None
    tables.set_optimizer_step(checkpoint["global_step"])
    return checkpoint


def check_exists(path: Path) -> None:
    if not (path / "trainer.pt").is_file():
        raise UsageError(f"{path} is not a checkpoint. Give the folder that holds trainer.pt and tables/.")


def _table_state(tables: Tables) -> dict[str, Any]:
    state = tables.sharded_state()
    for table, shard in tables.dynamic_shards().items():
        state |= {f"{table}.rank{dist.get_rank()}.{name}": value for name, value in shard.id_map.state().items()}
    return state


def _dynamic(tables: Tables) -> list[str]:
    return sorted(tables.dynamic_shards())


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
