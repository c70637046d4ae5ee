"""The kernels of row stores: a plain set for the CPU, and the same set in Triton."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from recbench.kernels.tables.arguments import Assignment, Distinct, Groups


class TableKernels(NamedTuple):
    """The plain functions of these names say what each does."""

    name: str
    deduplicate: Callable[..., Distinct]
    locate: Callable[..., Tensor]
    find: Callable[..., Tensor]
    assign: Callable[..., Assignment]
    initialize: Callable[..., None]
    exchange: Callable[..., None]
    gather: Callable[..., Tensor]
    pool: Callable[..., Tensor]
    number_bags: Callable[..., Tensor]
    group: Callable[..., Groups]
    update: Callable[..., None]


@cache
def plain_kernels() -> TableKernels:
    from recbench.kernels.tables import plain_ids, plain_rows

    return TableKernels(
        "plain",
        plain_ids.deduplicate,
        plain_ids.locate,
        plain_ids.find,
        plain_ids.assign,
        plain_rows.initialize,
        plain_rows.exchange,
        plain_rows.gather,
        plain_rows.pool,
        plain_rows.number_bags,
        plain_rows.group,
        plain_rows.update,
    )


@cache
def triton_kernels() -> TableKernels:
    from recbench.kernels.tables import triton_ids, triton_rows

    return TableKernels(
        "triton",
        triton_ids.deduplicate,
        triton_ids.locate,
        triton_ids.find,
        triton_ids.assign,
        triton_rows.initialize,
        triton_rows.exchange,
        triton_rows.gather,
        triton_rows.pool,
        triton_rows.number_bags,
        triton_rows.group,
        triton_rows.update,
    )


def kernels_for(device: torch.device) -> TableKernels:
    return triton_kernels() if device.type == "cuda" else plain_kernels()
