"""Has a group of ranks run HSTU's layers on all their batches together.

Each rank still loads its own batch, looks up its own rows and computes its own loss. Only between the first layer and
the last are its tokens elsewhere.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from recbench.kernels import JaggedMask
from recbench.kernels.devices import to_device
from recbench.models.hstu_layer import HSTULayers
from recbench.parallel.group import exchanged
from recbench.parallel.mesh import Mesh


class SharedLayers(HSTULayers):
    def __init__(self, layers: Iterable[nn.Module], mesh: Mesh, sequence: bool) -> None:
        super().__init__(layers)
        self._group = mesh.along("context", "tensor")
        self._host_group = mesh.along("context", "tensor", on_host=True)
        self._stripes, self._tensor = mesh.context, mesh.tensor
        self._pieces = mesh.tensor if sequence else 1
        """What a stripe is cut into. Ranks of a tensor group hold a piece each, or all the same."""

    def forward(self, x: Tensor, mask: JaggedMask) -> Tensor:
        # Between the hosts, so that no rank has to wait for its device to learn the sizes.
        sequences = self._host_group.gather_arrays(np.array([mask.lengths, mask.host_targets], np.int64).T)
        starts = np.cumsum([0, *(each[:, 0].sum() for each in sequences)])
        rows = max(1, -(-starts[-1] // (self._stripes * self._pieces)))  # On each rank.
        padding = rows * self._stripes * self._pieces - starts[-1]
        lengths, targets = np.concatenate([*sequences, [[padding, 0]]]).T
        joined = replace(
            mask,
            offsets=to_device(np.cumsum([0, *lengths]), x.device),
            targets=to_device(targets, x.device),
            lengths=lengths.tolist(),
            host_targets=targets.tolist(),
        )

        # A holder has an owner's tokens in the rows from bounds[holder, owner] to bounds[holder, owner + 1].
        me, holders = self._group.rank, np.arange(self._group.size)
        stripes, first_rows = holders // self._tensor, holders % self._pieces * rows
        bounds = (starts - stripes[:, None] + self._stripes - 1) // self._stripes
        bounds = bounds.clip(first_rows[:, None], first_rows[:, None] + rows)
        counts = np.diff(bounds)
        own = [np.arange(*bounds[at, me : me + 2]) * self._stripes + stripes[at] - starts[me] for at in holders]

        x = self._send(_rows(x, np.concatenate(own)), counts[:, me], counts[me])
        x = super().forward(F.pad(x, (0, 0, 0, rows - len(x))), joined)

        # Of the ranks that hold the same rows, each owner asks one.
        asked = (holders[:, None] - holders) % (self._tensor // self._pieces) == 0
        returned = np.flatnonzero(np.repeat(asked[me], counts[me]))
        x = self._send(_rows(x, returned), (counts * asked)[me], (counts * asked)[:, me])
        return _rows(x, np.concatenate([own[at] for at in holders[asked[:, me]]]).argsort(kind="stable"))

    def _send(self, x: Tensor, sent: np.ndarray, received: np.ndarray) -> Tensor:
        there = partial(self._group.all_to_all, sent=sent.tolist(), received=received.tolist())
        back = partial(self._group.all_to_all, sent=received.tolist(), received=sent.tolist())
        return exchanged(x, there, back)


def _rows(x: Tensor, indices: np.ndarray) -> Tensor:
    return x.index_select(0, to_device(indices, x.device))
