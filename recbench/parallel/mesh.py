"""The ranks as a grid of data × context × tensor, the groups along its axes, and the exchanges within a group."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Literal, get_args

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from recbench.errors import UsageError
from recbench.parallel.config import RingSplit

Axis = Literal["data", "context", "tensor"]
Collective = Callable[[Tensor], Tensor]
Pending = Callable[[], Tensor]
"""Waits for a transfer, and returns what came."""

# torch 2.13 renamed them.
ALL_GATHER = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
REDUCE_SCATTER = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class RankGroup:
    """Tensors are cut and joined along their first dimension."""

    def __init__(self, process_group: Any, size: int, rank: int) -> None:
        self._group, self.size, self.rank = process_group, size, rank

    def start_all_reduce(self, x: Tensor) -> Pending:
        """Sums in place."""
        return _pending(x, dist.all_reduce(x, group=self._group, async_op=True))

    def start_all_to_all(self, x: Tensor, sent: list[int], received: list[int]) -> Pending:
        out = x.new_empty(sum(received), *x.shape[1:])
        return _pending(out, dist.all_to_all_single(out, x.contiguous(), received, sent, self._group, async_op=True))

    def all_gather(self, x: Tensor) -> Tensor:
        out = x.new_empty(self.size * len(x), *x.shape[1:])
        return _pending(out, ALL_GATHER(out, x.contiguous(), self._group, async_op=True))()

    def reduce_scatter(self, x: Tensor) -> Tensor:
        out = x.new_empty(len(x) // self.size, *x.shape[1:])
        return _pending(out, REDUCE_SCATTER(out, x.contiguous(), group=self._group, async_op=True))()

    def all_reduce(self, x: Tensor) -> Tensor:
        return self.start_all_reduce(x.clone(memory_format=torch.contiguous_format))()

    def all_to_all(self, x: Tensor, sent: list[int], received: list[int]) -> Tensor:
        return self.start_all_to_all(x, sent, received)()

    def pass_on(self, x: Tensor) -> Pending:
        """To the next rank of the ring, and from the one before. Call what it returns only once."""
        after, before = ((self.rank + step) % self.size for step in (1, -1))
        if x.is_cuda and dist.get_backend(self._group) == "gloo":  # Whose send and receive take no CUDA tensors.
            sent, received = ([len(x) * (rank == peer) for rank in range(self.size)] for peer in (after, before))
            return self.start_all_to_all(x, sent, received)
        out = torch.empty_like(x)
        sides = (dist.isend, x, after), (dist.irecv, out, before)
        transfers = [dist.P2POp(op, tensor, group=self._group, group_peer=peer) for op, tensor, peer in sides]
        return _pending(out, *dist.batch_isend_irecv(transfers))

    def gather_arrays(self, own: np.ndarray) -> list[np.ndarray]:
        """Every rank's array, whatever their lengths. For a group on the host."""
        counts = self.all_gather(torch.tensor([len(own)])).tolist()
        padded = np.zeros((max(1, *counts), *own.shape[1:]), own.dtype)
        padded[: len(own)] = own
        gathered = np.split(self.all_gather(torch.from_numpy(padded)).numpy(), self.size)
        return [part[:count] for part, count in zip(gathered, counts, strict=True)]

    def shard(self, whole: Tensor, dim: int) -> Tensor:
        """This rank's part of a tensor that all have. For a group on the host."""
        return distribute_tensor(whole.cpu(), self._mesh(), [Shard(dim)], src_data_rank=None).to_local()

    def unshard(self, part: Tensor, dim: int) -> Tensor:
        return DTensor.from_local(part.cpu(), self._mesh(), [Shard(dim)]).full_tensor()

    def _mesh(self) -> DeviceMesh:
        return DeviceMesh.from_group(self._group, "cpu")


def _pending(result: Tensor, *works: Any) -> Pending:
    def wait() -> Tensor:
        for work in works:
            work.wait()
        return result

    return wait


class Mesh:
    """Tensor parallelism talks most, so its ranks are neighbours. All ranks must ask for groups in the same order."""

    def __init__(self, ranks: int, context: int = 1, tensor: int = 1, timeout: timedelta | None = None) -> None:
        self.ranks, self.context, self.tensor = ranks, context, tensor
        self._grid = np.arange(ranks).reshape(-1, context, tensor)
        self._timeout = timeout
        self._groups: dict[tuple[bytes, int, bool], RankGroup] = {}

    def along(self, *axes: Axis, on_host: bool = False) -> RankGroup:
        """The ranks that differ from this one only on these axes. `on_host` gives a group for CPU tensors."""
        return self._group_among(self._rows(*axes), on_host)

    def rings(self, split: RingSplit) -> tuple[RankGroup, RankGroup]:
        """Within the context group: the a neighbours that pass queries round, and the b that pass keys and values."""
        a, b = split
        tiles = self._rows("context").reshape(-1, b, a)
        return self._group_among(tiles.reshape(-1, a), False), self._group_among(tiles.mT.reshape(-1, b), False)

    def new_group(self, rows: np.ndarray, on_host: bool) -> RankGroup:
        """Makes a group of each row of ranks, and returns this rank's."""
        backend = "gloo" if on_host else None
        own, _ = dist.new_subgroups_by_enumeration(rows.tolist(), self._timeout, backend)
        return RankGroup(own, dist.get_world_size(own), dist.get_rank(own))

    def _rows(self, *axes: Axis) -> np.ndarray:
        places = [get_args(Axis).index(axis) for axis in axes]
        size = np.prod([self._grid.shape[place] for place in places])
        return np.moveaxis(self._grid, places, range(-len(places), 0)).reshape(-1, size)

    def _group_among(self, rows: np.ndarray, on_host: bool) -> RankGroup:
        key = rows.tobytes(), rows.shape[1], on_host
        if key not in self._groups:
            self._groups[key] = self.new_group(rows, on_host) if rows.shape[1] > 1 else RankGroup(None, 1, 0)
        return self._groups[key]


def exchanged(x: Tensor, forward: Collective, backward: Collective) -> Tensor:
    """`forward(x)`, whose gradient goes through `backward`."""
    return _Exchanged.apply(x, forward, backward)


class _Exchanged(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Collective, backward: Collective) -> Tensor:
        ctx.exchange = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.exchange(gradient), None, None


def gather_objects(own: Any) -> list[Any]:
    """From every rank of the job, in their order."""
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, own)
    return gathered


@contextmanager
def raising_on_all_ranks() -> Iterator[None]:
    """Every rank of the job enters it. A UsageError on one is raised on all, so that none is left waiting."""
    message = None
    try:
        yield
    except UsageError as error:
        message = str(error)
    if messages := [each for each in gather_objects(message) if each is not None]:
        raise UsageError(messages[0])
