"""Jagged batches: which tokens may attend to which, and the two ways to run an attention on them.

`attend_padded` pads sequences of like length to one size, for a dense attention. `jagged_attention` ties a pair of
jagged kernels into autograd, and gives them inputs that they can read.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, ClassVar, NamedTuple, NoReturn, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from recbench.counts import Count, counted
from recbench.errors import UsageError
from recbench.kernels.devices import to_device

BEYOND_ANY_LENGTH = 2**30
_ALIGNED_SIZE = 8

_Kept = TypeVar("_Kept")


@dataclass(frozen=True)
class JaggedMask:
    """Sequences laid end to end, each made of contextual, history and target tokens, in that order."""

    offsets: Tensor
    """[sequences + 1], on the device: where each sequence starts."""
    targets: Tensor
    """[sequences], on the device: how many of its last tokens are targets."""
    lengths: list[int]
    """The sequences' lengths again, on the host, so that no kernel has to wait for the device."""
    context: int = 0
    """Contextual tokens share one position, and see everything but the targets."""
    window: int | None = None
    """How many positions back a token sees."""
    target_group: int = 1
    """Targets see each other only within consecutive groups of this size."""
    host_targets: list[int] | None = None
    """`targets` again, on the host. Only a mask that is to be counted, or joined with other ranks', needs it."""
    seconds: Tensor | None = None
    """[tokens]: each one's time. Only an attention with a bias for it needs it."""
    schedules: dict[Any, Any] = field(default_factory=dict, init=False, repr=False, compare=False)
    """What kernels have worked out from it, for the other layers to use again."""

    @property
    def rules(self) -> tuple[int, int | None, int]:
        """The context, window and group, within what a kernel's 32-bit sums can take."""
        window = None if self.window is None or self.window >= BEYOND_ANY_LENGTH else self.window
        return self.context, window, min(self.target_group, BEYOND_ANY_LENGTH)

    def kept(self, key: Any, make: Callable[[], _Kept]) -> _Kept:
        """What `make` gives, worked out once for all layers."""
        if torch.compiler.is_compiling():  # It merges the repeats itself, and allows no side effect in a checkpoint.
            return make()
        if key not in self.schedules:
            self.schedules[key] = make()
        return self.schedules[key]

    def visible_pairs(self) -> int:
        """How many keys all queries see together, but for what targets see of each other."""
        if "pairs" not in self.schedules:
            lengths, targets, reach = np.array(self.lengths), np.array(self.host_targets), self.rules[1]
            context = np.minimum(self.context, lengths - targets)
            history, reach = lengths - targets - context, BEYOND_ANY_LENGTH if reach is None else reach

            def among(tokens: np.ndarray) -> np.ndarray:
                """Each with those before it that are in reach."""
                beyond = (tokens - reach).clip(min=0)
                return (tokens * (tokens - 1) - beyond * (beyond - 1)) // 2

            later = history + targets
            with_context = context * (context + history + np.minimum(later, reach))
            self.schedules["pairs"] = int((with_context + later + among(later) - among(targets)).sum())
        return self.schedules["pairs"]

    def dense(self, sequences: Tensor, size: int) -> Tensor:
        """[len(sequences), size, size]: whether query i sees key j. Padding sees nothing and is not seen."""
        token = torch.arange(size, device=self.offsets.device)
        return self.sees(sequences, token[:, None], token[None, :])

    def sees(self, sequences: Tensor, i: Tensor, j: Tensor) -> Tensor:
        """The same for any places within the sequences, which broadcast to [len(sequences), queries, keys]."""
        length = self.offsets.diff()[sequences, None, None]
        history_end = length - self.targets[sequences, None, None]
        distance = (i - self.context + 1).clamp(min=0) - (j - self.context + 1).clamp(min=0)

        sees = (i == j) | (distance > 0)
        if self.window is not None:
            sees &= distance <= self.window
        same_group = (i - history_end) // self.target_group == (j - history_end) // self.target_group
        sees = sees & ((j < history_end) | same_group)
        sees |= (i < self.context) & (j < history_end)
        return sees & (i < length) & (j < length)


def _refuse_lengths(mask: JaggedMask) -> NoReturn:
    raise UsageError(
        "The attention reads mask.lengths on the host, which a compiled or replayed step does not know. "
        "Set model.attention to TritonAttention or BucketedAttention, or turn off model.cuda_graph and model.compile."
    )


@dataclass(frozen=True, kw_only=True)
class PaddedMask(JaggedMask):
    """For a step that is compiled or replayed: only the device knows the lengths, and padding follows the last token.

    An attention gives the padding zeros, as its output and as its gradients.
    """

    lengths: ClassVar[Any] = property(_refuse_lengths)  # type: ignore[misc]
    tokens: int
    """With the padding."""
    longest: int
    """No sequence has more tokens."""


def enumerate_jagged(lengths: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """For each of `total` elements, its sequence and its place in it. The last sequence takes any that are left."""
    index, ends = torch.arange(total, device=lengths.device), lengths.cumsum(0)
    sequence = torch.searchsorted(ends, index, right=True).clamp(max=len(ends) - 1)
    return sequence, index - (ends - lengths)[sequence]


class Block(NamedTuple):
    """The queries of one stripe against the keys of another. Of n stripes, stripe r holds tokens r, r + n and so on."""

    mask: JaggedMask
    """The whole batch's. Its tokens are a multiple of `stripes`."""
    scale: float
    """Of HSTU's output. Softmax has none."""
    stripes: int
    query_stripe: int
    key_stripe: int

    def rows_before(self, tokens: Tensor, stripe: int) -> Tensor:
        """How many of the batch's first `tokens` are in a stripe."""
        return (tokens - stripe + self.stripes - 1) // self.stripes


class Padding(NamedTuple):
    multiple: int
    """Lengths are rounded up to a multiple of this."""
    spread: float
    """Then the most that a bucket's longest is over its shortest."""


TIGHT_PADDING = Padding(multiple=1, spread=1.25)


def length_buckets(lengths: list[int], spread: float = TIGHT_PADDING.spread) -> list[list[int]]:
    """Groups of the non-empty sequences' indices. Each starts with its longest, up to `spread` times its shortest."""
    buckets: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if buckets and lengths[buckets[-1][0]] <= spread * lengths[index]:
            buckets[-1].append(index)
        elif lengths[index]:
            buckets.append([index])
    return buckets


class _Layout(NamedTuple):
    sequences: tuple[Tensor, ...]
    sizes: list[int]
    """Those of each bucket."""
    tokens: Tensor
    """For each padded place, its token. Padding repeats the sequence's last."""
    places: Tensor
    """For each token, its padded place."""
    is_padding: Tensor | None = None
    """[tokens, 1, 1]: those after the last sequence of a `PaddedMask`."""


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
    layout = mask.kept(padding, lambda: _one_bucket(mask) if isinstance(mask, PaddedMask) else _lay_out(mask, padding))
    shapes = [(len(sequences), size) for sequences, size in zip(layout.sequences, layout.sizes, strict=True)]
    # One gather for all buckets: one each would cost a full-size gradient each.
    gathered = [x.index_select(0, layout.tokens) for x in (q, k, v)]
    padded = [x.split([count * size for count, size in shapes]) if len(shapes) > 1 else [x] for x in gathered]
    outputs = []
    for sequences, shape, *inputs in zip(layout.sequences, shapes, *padded, strict=True):
        q_b, k_b, v_b = (x.unflatten(0, shape) for x in inputs)
        outputs.append(attend(q_b, k_b, v_b, sequences).flatten(0, 1))
    out = joined(outputs).index_select(0, layout.places)
    return out if layout.is_padding is None else out.masked_fill(layout.is_padding, 0)


def _one_bucket(mask: PaddedMask) -> _Layout:
    """With room for the longest sequence that there can be, so that its shape is the same for any lengths."""
    size, lengths = -(-mask.longest // _ALIGNED_SIZE) * _ALIGNED_SIZE, mask.offsets.diff()
    steps, sequences = (torch.arange(count, device=lengths.device) for count in (size, len(lengths)))
    tokens = torch.minimum(mask.offsets[:-1, None] + steps, mask.offsets[1:, None] - 1).clamp(min=0)
    sequence, place = enumerate_jagged(lengths, mask.tokens)
    is_padding = place >= lengths[sequence]
    return _Layout((sequences,), [size], tokens.flatten(), sequence * size + place % size, is_padding[:, None, None])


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


def jagged_attention(kernels: ModuleType, q: Tensor, k: Tensor, v: Tensor, mask: JaggedMask, scale: float) -> Tensor:
    """`kernels` has the functions `output` and `gradients`."""
    if not len(q):
        return q + k + v
    head_dim = q.shape[-1]
    out = _JaggedAttention.apply(kernels, *map(pad_heads, (q, k, v)), mask, head_dim**-0.5, scale)
    return out if out.shape == q.shape else out[..., :head_dim]


class _JaggedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: ModuleType, q: Tensor, k: Tensor, v: Tensor, *settings: Any) -> Tensor:
        q, k, v = aligned(q), aligned(k), aligned(v)
        ctx.save_for_backward(q, k, v)
        ctx.kernels, ctx.settings = kernels, settings
        with counted_attention(q, settings[0], backward=False):
            return kernels.output(q, k, v, *settings)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        inputs = *ctx.saved_tensors, aligned(d_out)
        with counted_attention(d_out, ctx.settings[0], backward=True):
            return None, *ctx.kernels.gradients(*inputs, *ctx.settings), None, None, None


def counted_attention(like: Tensor, mask: JaggedMask, backward: bool) -> AbstractContextManager[Any]:
    products, tensors = (5, 7) if backward else (2, 4)  # The scores are not kept, so it makes them again.

    def count() -> Count:
        flops = 2 * products * mask.visible_pairs() * like.shape[1] * like.shape[2]
        return Count(tensors * like.nbytes, flops, str(like.dtype).removeprefix("torch."))

    return counted("attention", None if mask.host_targets is None else count)


def pad_heads(x: Tensor) -> Tensor:
    """To a head dim that the kernels have. Zeros add nothing to a dot product, so this is exact."""
    padding = max(16, 1 << (x.shape[-1] - 1).bit_length()) - x.shape[-1]
    return F.pad(x, (0, padding)) if padding else x


def aligned(x: Tensor) -> Tensor:
    """`x` as the copy engine can read it. Column slices of a fused projection pass without a copy."""
    readable = x.stride()[1:] == (x.shape[2], 1) and x.stride(0) >= x.shape[1] * x.shape[2]
    if readable and x.data_ptr() % 16 == 0 and x.stride(0) * x.itemsize % 16 == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def joined(parts: list[Tensor], dim: int = 0) -> Tensor:
    """`torch.cat`, without its copy of a single part."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)
