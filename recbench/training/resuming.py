"""What Lightning's checkpoints lack for a run to go on exactly where it stopped."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

RandomState = dict[str, Tensor]
"""By the type of device."""


def gather_random_states(device: torch.device) -> list[RandomState]:
    """Every rank's generators, which draw dropout and negatives."""
    state = {"cpu": torch.get_rng_state()}
    if device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device)
    states: list[RandomState] = [{} for _ in range(dist.get_world_size())]
    dist.all_gather_object(states, state)
    return states


def restore_random_state(states: list[RandomState], device: torch.device) -> None:
    """On another number of ranks, or another kind of device, there is no draw to repeat."""
    if len(states) == dist.get_world_size() and device.type in (state := states[dist.get_rank()]):
        torch.set_rng_state(state["cpu"])
        if device.type == "cuda":
            torch.cuda.set_rng_state(state["cuda"], device)


def reopen_cut_epoch(checkpoint: dict[str, Any], batches_per_epoch: float) -> None:
    """Lightning counts an epoch that `max_steps` or a stop cut short as done, and would skip the rest of it."""
    loop = checkpoint.get("loops", {}).get("fit_loop")
    if loop and 0 < loop["epoch_loop.batch_progress"]["current"]["processed"] < batches_per_epoch:
        for epochs in loop["epoch_progress"].values():
            epochs["processed"] = epochs["completed"] = epochs["started"] - 1
