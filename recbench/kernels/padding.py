"""Runs a dense attention on a jagged batch, with sequences of like length padded to one size."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from recbench.kernels.devices import to_device
from recbench.kernels.joining import joined
from recbench.kernels.mask import JaggedMask, length_buckets


class Padding(NamedTuple):
    multiple: int
    """Lengths are rounded up to a multiple of this."""
    spread: float
    """Then the most that a bucket's longest is over its shortest."""


class _Layout(NamedTuple):
    sequences: tuple[Tensor, ...]
    sizes: list[int]
    """Those of each bucket."""
    tokens: Tensor
    """For each padded place, its token. Padding repeats the sequence's last."""
    places: Tensor
    """For each token, its padded place."""


def attend_padded(
    attend: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: JaggedMask,
    padding: Padding,
) -> Tensor:
    """`attend` takes a bucket's Q, K and V as [sequences, size, heads, head_dim], and the sequences' indices."""
    if not len(q):
        return q + k + v
    if padding not in mask.schedules:
        mask.schedules[padding] = _lay_out(mask, padding)
    layout: _Layout = mask.schedules[padding]
    shapes = [(len(sequences), size) for sequences, size in zip(layout.sequences, layout.sizes, strict=True)]
    # One gather for all buckets: one each would cost a full-size gradient each.
    gathered = [x.index_select(0, layout.tokens) for x in (q, k, v)]
    padded = [x.split([count * size for count, size in shapes]) if len(shapes) > 1 else [x] for x in gathered]
    outputs = []
    for sequences, shape, *inputs in zip(layout.sequences, shapes, *padded, strict=True):
        q_b, k_b, v_b = (x.unflatten(0, shape) for x in inputs)
        outputs.append(attend(q_b, k_b, v_b, sequences).flatten(0, 1))
    return joined(outputs).index_select(0, layout.places)


def _lay_out(mask: JaggedMask, padding: Padding) -> _Layout:
    lengths = np.array(mask.lengths)
    rounded = (-(-lengths // padding.multiple) * padding.multiple).tolist()
    buckets = length_buckets(rounded, padding.spread)
    counts, sizes = [len(members) for members in buckets], [rounded[members[0]] for members in buckets]
    order, room = np.concatenate(buckets), np.repeat(sizes, counts)
    ends, shifts = lengths.cumsum(), np.zeros_like(lengths)  # A token's place is its index plus its sequence's shift.
    shifts[order] = room.cumsum() - room - (ends - lengths)[order]
    tokens = np.minimum(np.arange(room.sum()) - shifts[order].repeat(room), (ends[order] - 1).repeat(room))
    tables = order, tokens, np.arange(ends[-1]) + shifts.repeat(lengths)
    sent = to_device(np.concatenate(tables), mask.offsets.device).split([len(table) for table in tables])
    return _Layout(sent[0].split(counts), sizes, *sent[1:])
