"""The ranks as a grid of data × context × tensor, and the groups along its axes."""

from datetime import timedelta
from typing import Literal, get_args

import numpy as np
import torch.distributed as dist

from recbench.parallel.config import Split
from recbench.parallel.group import Group

Axis = Literal["data", "context", "tensor"]


class Mesh:
    """Tensor parallelism talks most, so its ranks are neighbours. All ranks must ask for groups in the same order."""

    def __init__(self, ranks: int, context: int = 1, tensor: int = 1, timeout: timedelta | None = None) -> None:
        self.ranks, self.context, self.tensor = ranks, context, tensor
        self._grid = np.arange(ranks).reshape(-1, context, tensor)
        self._timeout = timeout
        self._groups: dict[tuple[bytes, int, bool], Group] = {}

    def along(self, *axes: Axis, on_host: bool = False) -> Group:
        """The ranks that differ from this one only on these axes. `on_host` gives a group for CPU tensors."""
        return self._group_among(self._rows(*axes), on_host)

    def rings(self, split: Split) -> tuple[Group, Group]:
        """Within the context group: the a neighbours that pass queries round, and the b that pass keys and values."""
        a, b = split
        tiles = self._rows("context").reshape(-1, b, a)
        return self._group_among(tiles.reshape(-1, a), False), self._group_among(tiles.mT.reshape(-1, b), False)

    def new_group(self, rows: np.ndarray, on_host: bool) -> Group:
        """Makes a group of each row of ranks, and returns this rank's."""
        backend = "gloo" if on_host else None
        own, _ = dist.new_subgroups_by_enumeration(rows.tolist(), self._timeout, backend)
        return Group(own, dist.get_world_size(own), dist.get_rank(own))

    def _rows(self, *axes: Axis) -> np.ndarray:
        places = [get_args(Axis).index(axis) for axis in axes]
        size = np.prod([self._grid.shape[place] for place in places])
        return np.moveaxis(self._grid, places, range(-len(places), 0)).reshape(-1, size)

    def _group_among(self, rows: np.ndarray, on_host: bool) -> Group:
        key = rows.tobytes(), rows.shape[1], on_host
        if key not in self._groups:
            self._groups[key] = self.new_group(rows, on_host) if rows.shape[1] > 1 else Group(None, 1, 0)
        return self._groups[key]
