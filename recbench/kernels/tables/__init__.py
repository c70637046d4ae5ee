"""The kernels of dynamic and offloaded tables: a plain set for the CPU, and the same set in Triton."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from recbench.kernels.tables.ids import Assignment, Distinct


class TableKernels(NamedTuple):
    """The plain functions of these names say what each does."""

    name: str
    deduplicate: Callable[..., Distinct]
    find: Callable[..., Tensor]
    assign: Callable[..., Assignment]
    initialize: Callable[..., None]
    exchange: Callable[..., None]
    gather: Callable[..., Tensor]
    pool: Callable[..., tuple[Tensor, Tensor]]
    update: Callable[..., None]


@cache
def plain_kernels() -> TableKernels:
    from recbench.kernels.tables import plain_ids, plain_rows

    return TableKernels(
        "plain",
        plain_ids.deduplicate,
        plain_ids.find,
        plain_ids.assign,
        plain_rows.initialize,
        plain_rows.exchange,
        plain_rows.gather,
        plain_rows.pool,
        plain_rows.update,
    )


@cache
def triton_kernels() -> TableKernels:
    from recbench.kernels.tables import triton_distinct, triton_lookup, triton_map, triton_transfer, triton_update

    return TableKernels(
        "triton",
        triton_distinct.deduplicate,
        triton_map.find,
        triton_map.assign,
        triton_transfer.initialize,
        triton_transfer.exchange,
        triton_lookup.gather,
        triton_lookup.pool,
        triton_update.update,
    )


def kernels_for(device: torch.device) -> TableKernels:
    return triton_kernels() if device.type == "cuda" else plain_kernels()
