"""Tiled ring attention.

Each of n = a·b ranks holds a stripe of Q, K and V. Queries go round a ring of a ranks, and keys and values round a ring
of b, so each rank computes a×b of the n×n blocks. The partial results then go round the same rings to their owners,
growing as they go. Every hop is started before a block and waited for after it. Only the last has no block to hide it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recbench.kernels import Attention, JaggedMask
from recbench.kernels.blocks import BlockKernel, zero_total
from recbench.kernels.jagged import Block
from recbench.parallel.config import DTYPES, ContextParallel
from recbench.parallel.mesh import Mesh, Pending, RankGroup

Tensors = Sequence[Tensor]

_ALIGNMENT = 16


class RingHooks:
    """Every block and hop goes through this, so that a benchmark can count and time them."""

    def block(self, name: str) -> AbstractContextManager[Any]:
        return nullcontext()

    def hop(self, name: str, ring: RankGroup, message: Tensor) -> Pending:
        return ring.pass_on(message)


class RingAttention(Attention):
    """Takes and returns this rank's stripe. The mask is the whole batch's."""

    def __init__(
        self, kernel: BlockKernel, mesh: Mesh, config: ContextParallel, hooks: RingHooks | None = None
    ) -> None:
        self.kernel, self.config, self.meter = kernel, config, hooks or RingHooks()
        self._forward_rings, self._backward_rings = map(mesh.rings, config.splits())

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: JaggedMask, scale: float) -> Tensor:
        return _RingAttention.apply(q, k, v, self, mask, scale)

    def describe(self, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
        return super().describe(device, dtype) | self.kernel.describe(device, dtype)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: JaggedMask, scale: float) -> Tensors:
        """The output, and the log-sum-exp if the kernel has one."""
        kernel, (query_ring, key_ring) = self.kernel, self._forward_rings
        transit = DTYPES[self.config.output_dtype] if self.config.output_dtype else q.dtype
        queries = _InputRing(self.meter, "fwd_q", query_ring, [q])
        keys = _InputRing(self.meter, "fwd_kv", key_ring, [k, v])
        outputs = _ResultRing(self.meter, "fwd_out", query_ring, lambda: kernel.new_totals(q), kernel.merge, [transit])
        for visit in _visits(query_ring, key_ring, queries, keys):
            with self.meter.block("fwd_comp"):
                block = Block(mask, scale, self.config.size, *visit.stripes)
                kernel.forward(block, visit.queries[0], visit.keys[0], visit.keys[1], outputs.totals(visit.query_slot))
            if visit.ends_queries:
                outputs.send(visit.query_slot)
        out, *others = outputs.own()
        return out.to(q.dtype), *others

    def backward(self, own_queries: Tensors, k: Tensor, v: Tensor, mask: JaggedMask, scale: float) -> Tensors:
        """`own_queries` is Q and dO, then O and the log-sum-exp if the kernel needs them."""
        query_ring, key_ring = self._backward_rings
        transit = DTYPES[self.config.gradient_dtype]
        queries = _InputRing(self.meter, "bwd_dqol", query_ring, own_queries)
        keys = _InputRing(self.meter, "bwd_kv", key_ring, [k, v])
        dq = _ResultRing(self.meter, "bwd_dq", query_ring, lambda: [zero_total(k)], _add, [transit])
        dkv = _ResultRing(self.meter, "bwd_dkv", key_ring, lambda: [zero_total(k), zero_total(v)], _add, [transit] * 2)
        for visit in _visits(query_ring, key_ring, queries, keys):
            with self.meter.block("bwd_comp"):
                block = Block(mask, scale, self.config.size, *visit.stripes)
                totals = *dq.totals(visit.query_slot), *dkv.totals(visit.key_slot)
                self.kernel.backward(block, visit.queries, visit.keys[0], visit.keys[1], totals)
            if visit.ends_queries:
                dq.send(visit.query_slot)
            if visit.ends_keys:
                dkv.send(visit.key_slot)
        return [total.to(k.dtype) for total in (*dq.own(), *dkv.own())]


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, ring: RingAttention, *settings: Any) -> Tensor:
        with torch.autocast(q.device.type, enabled=False):
            totals = ring.forward(q, k, v, *settings)
        ctx.save_for_backward(q, k, v, *(totals if ring.kernel.needs_output else ()))
        ctx.ring, ctx.settings = ring, settings
        return totals[0]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, *totals = ctx.saved_tensors
        with torch.autocast(q.device.type, enabled=False):
            return *ctx.ring.backward([q, d_out, *totals], k, v, *ctx.settings), None, None, None


class _InputRing:
    """Inputs on their way round a ring. Slot s is those of the rank s places back."""

    def __init__(self, hooks: RingHooks, name: str, ring: RankGroup, own: Tensors) -> None:
        self._hooks, self._name, self._ring, self._own = hooks, name, ring, own
        self._pending: Pending | None = None

    def take(self, slot: int) -> Tensors:
        """Call it once for each slot, in order. It starts the next one's hop."""
        message = self._pending() if self._pending else None
        if slot < self._ring.size - 1:
            self._pending = self._hooks.hop(self._name, self._ring, _pack(self._own) if message is None else message)
        return self._own if message is None else _unpack(message, self._own)


class _ResultRing:
    """Partial results on their way to their owners: each rank adds its own, and passes the sum on."""

    def __init__(
        self,
        hooks: RingHooks,
        name: str,
        ring: RankGroup,
        new_totals: Callable[[], Tensors],
        merge: Callable[[Tensors, Tensors], None],
        transit: list[torch.dtype],
    ) -> None:
        """`transit` has the dtypes that the first totals travel in. Any others keep theirs."""
        self._hooks, self._name, self._ring = hooks, name, ring
        self._new_totals, self._merge, self._transit = new_totals, merge, transit
        self._totals: dict[int, Tensors] = {}
        self._pending: Pending | None = None

    def totals(self, slot: int) -> Tensors:
        if slot not in self._totals:
            self._totals[slot] = self._new_totals()
        return self._totals[slot]

    def send(self, slot: int) -> None:
        """When a slot's last block is done. Slots from 1 up must come in order; slot 0 stays here."""
        if slot:
            totals = self._with_arrivals(slot)
            self._pending = self._hooks.hop(self._name, self._ring, _pack(totals, self._transit))

    def own(self) -> Tensors:
        return self._with_arrivals(0)

    def _with_arrivals(self, slot: int) -> Tensors:
        totals = self._totals.pop(slot)
        if self._pending:
            self._merge(totals, _unpack(self._pending(), totals, self._transit))
        return totals


class _Visit(NamedTuple):
    query_slot: int
    key_slot: int
    queries: Tensors
    keys: Tensors
    stripes: tuple[int, int]
    ends_queries: bool
    ends_keys: bool
    """Whether it is the last block of its slot."""


def _visits(query_ring: RankGroup, key_ring: RankGroup, queries: _InputRing, keys: _InputRing) -> Iterator[_Visit]:
    """The queries stay once they have come, and each slot of keys meets them all."""
    a, b, column, row = query_ring.size, key_ring.size, query_ring.rank, key_ring.rank
    held: list[Tensors] = []
    for key_slot in range(b):
        current = keys.take(key_slot)
        # At first its own queries are all that a rank has. In the end they come last, to hide the others' return.
        order = [*range(1, a), 0] if key_slot else list(range(a))
        for query_slot in order:
            if not key_slot:
                held.append(queries.take(query_slot))
            stripes = row * a + (column - query_slot) % a, (row - key_slot) % b * a + column
            ends = key_slot == b - 1, query_slot == order[-1]
            yield _Visit(query_slot, key_slot, held[query_slot], current, stripes, *ends)


def _pack(parts: Tensors, dtypes: Sequence[torch.dtype] = ()) -> Tensor:
    """One message of bytes."""
    message = parts[0].new_empty(_extents(parts, dtypes)[-1].stop, dtype=torch.uint8)
    for target, part in zip(_unpack(message, parts, dtypes), parts, strict=True):
        target.copy_(part)
    return message


def _unpack(message: Tensor, like: Tensors, dtypes: Sequence[torch.dtype] = ()) -> Tensors:
    layout = zip(_extents(like, dtypes), _dtypes(like, dtypes), like, strict=True)
    return [message[extent].view(dtype).view(part.shape) for extent, dtype, part in layout]


def _extents(parts: Tensors, dtypes: Sequence[torch.dtype]) -> list[slice]:
    extents, end = [], 0
    for part, dtype in zip(parts, _dtypes(parts, dtypes), strict=True):
        start = end + -end % _ALIGNMENT
        extents.append(slice(start, end := start + part.numel() * dtype.itemsize))
    return extents


def _dtypes(parts: Tensors, first: Sequence[torch.dtype]) -> list[torch.dtype]:
    return [*first, *(part.dtype for part in parts[len(first) :])]


def _add(totals: Tensors, others: Tensors) -> None:
    for total, other in zip(totals, others, strict=True):
        total.add_(other)
