"""Stand-ins for other ranks and for the GPU's kernels. They allocate what the real ones do, and compute nothing."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.overrides import TorchFunctionMode

from recbench.kernels import Attention, FusedOps, JaggedMask
from recbench.kernels.blocks import BlockKernel
from recbench.kernels.jagged import Block
from recbench.kernels.layer import Term
from recbench.kernels.layer.launch import Launcher
from recbench.kernels.schedule import WIDEST_WITHOUT_WORKSPACE, workspace_bytes
from recbench.parallel.mesh import Mesh, Pending, RankGroup
from recbench.parallel.ring import RingAttention


class FakeMesh(Mesh):
    """This is rank 0, and every other rank has the same batch."""

    bytes_sent = 0.0

    def new_group(self, rows: np.ndarray, on_host: bool) -> RankGroup:
        return _FakeGroup(self, rows.shape[1])


class _FakeGroup(RankGroup):
    """Counts the bytes of ring algorithms, which send the least."""

    def __init__(self, mesh: FakeMesh, size: int) -> None:
        super().__init__(None, size, 0)
        self._counter = mesh

    def start_all_reduce(self, x: Tensor) -> Pending:
        self._count(x, 2 * (self.size - 1) / self.size)
        return lambda: x

    def start_all_to_all(self, x: Tensor, sent: list[int], received: list[int]) -> Pending:
        self._count(x, sum(sent[1:]) / max(1, len(x)))
        out = x.new_empty(sum(received), *x.shape[1:])
        return lambda: (out, x)[0]  # What is sent stays in memory until then.

    def pass_on(self, x: Tensor) -> Pending:
        return self.start_all_to_all(x, [0, len(x)], [len(x)])

    def all_gather(self, x: Tensor) -> Tensor:
        self._count(x, self.size - 1)
        return x.new_empty(self.size * len(x), *x.shape[1:])

    def reduce_scatter(self, x: Tensor) -> Tensor:
        self._count(x, (self.size - 1) / self.size)
        return x.new_empty(len(x) // self.size, *x.shape[1:])

    def gather_arrays(self, own: np.ndarray) -> list[np.ndarray]:
        return [own] * self.size

    def shard(self, whole: Tensor, dim: int) -> Tensor:
        return whole.chunk(self.size, dim)[0]

    def _count(self, x: Tensor, times: float) -> None:
        self._counter.bytes_sent += x.numel() * x.itemsize * times


class FusedAttention(Attention):
    """Keeps Q, K and V for the backward pass, and no attention matrix. Hopper's has a workspace as well."""

    def __init__(self, workspace: bool) -> None:
        self._workspace = workspace

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: JaggedMask, scale: float) -> Tensor:
        strands = np.square(mask.lengths)  # Two bytes for each pair under the causal mask.
        size = min(strands.sum() * q.shape[1], max(workspace_bytes(q.numel() * q.itemsize), strands.max(initial=0)))
        return _Fused.apply(q, k, v, int(size) if self._workspace and q.shape[2] > WIDEST_WITHOUT_WORKSPACE else 0)

    def of_rows(self, q: Tensor, k: Tensor, v: Tensor, rows: Tensor, mask: JaggedMask, scale: float) -> Tensor:
        return _Fused.apply(q, k, v, 0)

    def blocks(self) -> BlockKernel:
        return _FusedBlocks()


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, workspace: int) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.workspace = workspace
        return q.new_empty(q.shape)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [x.new_empty(x.shape) for x in ctx.saved_tensors]
        d_out.new_empty(ctx.workspace, dtype=torch.uint8)
        return *gradients, None


class _FusedBlocks(BlockKernel):
    """They add to their totals in place."""

    def forward(self, block: Block, q: Tensor, k: Tensor, v: Tensor, totals: Sequence[Tensor]) -> None:
        pass

    def backward(self, block: Block, queries: Sequence[Tensor], k: Tensor, v: Tensor, totals: Sequence[Tensor]) -> None:
        pass


class _NoLaunch(Launcher):
    def run(self, *args: Any, **rest: Any) -> None:
        pass


class UnlaunchedOps(FusedOps):
    """Its kernels only fill tensors that torch has allocated."""

    launch = _NoLaunch()

    def embed(self, terms: Sequence[Term], dropout: float, dtype: torch.dtype) -> Tensor:
        return _Embedded.apply(len(terms[0].indices), dtype, *(term.rows for term in terms))

    def check(self, device: torch.device, width: int, inner: int, dtype: torch.dtype) -> None:
        self.check_widths(width, inner)

    def check_fp8(self, device: torch.device, width: int, inner: int, dtype: torch.dtype) -> None:
        self.check_fp8_model(width, inner, dtype)


class _Embedded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: int, dtype: torch.dtype, *tables: Tensor) -> Tensor:
        ctx.tables = [(table.shape, table.dtype) for table in tables]
        return tables[0].new_empty(tokens, tables[0].shape[1], dtype=dtype)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(d_out.new_empty(shape, dtype=dtype) for shape, dtype in ctx.tables)


class MetaRing(RingAttention):
    """A large ring's many hops are far quicker to follow on meta tensors than on fake ones."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: JaggedMask, scale: float) -> Sequence[Tensor]:
        with unset_fake_temporarily():
            like = _shape_of(q)
            super().forward(like, like, like, mask, scale)
        return [q.new_empty(q.shape)]

    def backward(
        self, own_queries: Sequence[Tensor], k: Tensor, v: Tensor, mask: JaggedMask, scale: float
    ) -> Sequence[Tensor]:
        with unset_fake_temporarily():
            like = _shape_of(k)
            super().backward([like, like], like, like, mask, scale)
        return [k.new_empty(k.shape) for _ in "qkv"]


def _shape_of(x: Tensor) -> Tensor:
    """It takes no memory."""
    return torch.empty((), dtype=x.dtype, device="meta").expand(x.shape)


class FusedDropout(TorchFunctionMode):
    """A GPU's dropout keeps a byte for each value, and a CPU's a float."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.dropout and kwargs.get("training") and kwargs.get("p"):
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        return func(*args, **kwargs)
