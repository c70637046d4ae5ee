"""The two ops on either side of the attention, and the recomputing of what they would save.

project   [U, V, Q, K] = SiLU(LN(X)·W1 + b1)
output    Y = X + Dropout(U ⊙ LN(A))·W2

Meta's variant has the SiLU on U alone, and gives W2 [U, A, U ⊙ LN(A)].
"""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from recbench.errors import UsageError
from recbench.kernels.attention import Attention, is_newer
from recbench.kernels.jagged import JaggedMask
from recbench.kernels.layer.fp8 import Scales


class Exchange:
    """What ranks that split a layer's heads send each other. This one is for a single rank, and sends nothing.

    Autograd can follow `gather` and `reduce`. A backward pass written by hand calls their adjoints.
    """

    ranks = 1

    def gather(self, normed: Tensor) -> Tensor:
        """From this rank's rows, all those that W1 multiplies."""
        return normed

    def gather_adjoint(self, gradient: Tensor) -> Tensor:
        return gradient

    def reduce(self, product: Tensor) -> Tensor:
        """This rank's rows of the sum of all ranks' products with W2."""
        return product

    def reduce_adjoint(self, gradient: Tensor) -> Tensor:
        return gradient

    def average(self, means: Tensor) -> Tensor:
        """Turns means over this rank's columns into means over all, in place."""
        return means


class LayerWeights(NamedTuple):
    input_norm_weight: Tensor
    input_norm_bias: Tensor
    uvqk_weight: Tensor
    """W1, as [4 × heads × head_dim, width]."""
    uvqk_bias: Tensor
    attention_norm_weight: Tensor
    attention_norm_bias: Tensor
    output_weight: Tensor
    """W2, as [width, heads × head_dim], or in Meta's variant three times as wide."""

    def for_keys(self) -> "LayerWeights":
        """With only V's and K's parts of W1 and b1."""
        weight, bias = (each.unflatten(0, (4, -1))[1::2].flatten(0, 1) for each in (self.uvqk_weight, self.uvqk_bias))
        return self._replace(uvqk_weight=weight, uvqk_bias=bias)


class LayerSettings(NamedTuple):
    heads: int
    """On this rank."""
    eps: float
    dropout: float
    """0 in evaluation."""
    selective: bool
    """Whether to rebuild in the backward pass what takes no matrix product, and not keep it."""
    exchange: Exchange
    keeps_draws: bool = False
    """Whether recomputing has to keep its random numbers. In a CUDA graph, the generator cannot be wound back."""
    meta: bool = False
    """Whether it is Meta's variant."""
    fp8: Scales | None = None
    """With these, both products take their operands in FP8."""


class Term(NamedTuple):
    """What a token gets from one table: scale · rows[index]."""

    rows: Tensor
    """[rows, width]"""
    indices: Tensor
    """[tokens]. A token whose index is negative gets nothing."""
    scale: float = 1.0


@dataclass
class Projection:
    """The attention takes V, Q and K, each [tokens, heads, head_dim]. The rest is for the same ops' `output`."""

    residual: Tensor
    u: Tensor
    v: Tensor
    q: Tensor
    k: Tensor
    saving: AbstractContextManager[Any] = field(default_factory=nullcontext)
    """The attention runs inside it. Selective recompute uses it to drop the V, Q and K that the attention saves."""


class LayerOps(ABC):
    """An implementation of the ops. Subclass it, and name it in `model.ops`, to try your own."""

    compilable = True
    """Whether torch.compile can trace them. If not, the layers run as they are within a compiled model."""

    has_meta_variant = False
    """Whether they follow `settings.meta`. A subclass with its own `project` or `output` has to say so anew."""

    def __init_subclass__(cls) -> None:
        if any(is_newer(cls, op, than="has_meta_variant") for op in ("project", "output")):
            cls.has_meta_variant = False
        if is_newer(cls, "project", than="project_keys"):  # An inherited short cut would bypass it.
            cls.project_keys = LayerOps.project_keys  # type: ignore[method-assign]

    @abstractmethod
    def project(self, x: Tensor, weights: LayerWeights, settings: LayerSettings) -> Projection:
        """`x` is [tokens, width]."""

    @abstractmethod
    def output(
        self, attended: Tensor, projection: Projection, weights: LayerWeights, settings: LayerSettings
    ) -> Tensor:
        """`attended` is [tokens, heads × head_dim], and the result [tokens, width]. It may use up the projection."""

    def project_keys(self, x: Tensor, rows: Tensor, weights: LayerWeights, settings: LayerSettings) -> Projection:
        """Only its V and K are used, and its residual, which is those rows of x."""
        return replace(self.project(x, weights, settings), residual=x.index_select(0, rows))

    def attend(self, attention: Attention, projection: Projection, mask: JaggedMask, scale: float) -> Tensor:
        with projection.saving:
            return attention(projection.q, projection.k, projection.v, mask, scale)

    def embed(self, terms: Sequence[Term], dropout: float, dtype: torch.dtype) -> Tensor:
        """The first layer's input: Dropout(Σ terms), as [tokens, width]."""
        parts = []
        for rows, indices, scale in terms:
            wide = rows.to(torch.promote_types(rows.dtype, torch.float32))  # A row's many gradients add up in this.
            parts.append(F.pad(wide * scale, (0, 0, 1, 0)).index_select(0, indices.clamp(min=-1) + 1).to(dtype))
        return F.dropout(sum(parts[1:], parts[0]), dropout)

    def check(self, device: torch.device, width: int, inner: int, dtype: torch.dtype) -> None:  # noqa: B027
        """Raise UsageError if this cannot run so. `inner` is heads × head_dim. Called before training."""

    def check_fp8(self, device: torch.device, width: int, inner: int, dtype: torch.dtype) -> None:
        """The same for FP8, where `inner` is one rank's."""
        raise UsageError(f"{type(self).__name__} has no FP8. Set model.ops to FusedOps on a GPU, or remove model.fp8.")


def recomputed(function: Callable[..., Tensor], settings: LayerSettings, *inputs: Tensor) -> Tensor:
    """`function(*inputs)`, run again in the backward pass with the same random numbers."""
    if not settings.keeps_draws:
        return checkpoint(function, *inputs, use_reentrant=False)
    contexts = partial(create_selective_checkpoint_contexts, _keep_draws)
    return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False, context_fn=contexts)


def _keep_draws(context: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
        return CheckpointPolicy.PREFER_RECOMPUTE
    if op._schema.is_mutable:
        raise UsageError(f"A padded step cannot recompute {op}, which draws in place. Set model.recompute to none.")
    return CheckpointPolicy.MUST_SAVE


def rebuilding(tensor: Tensor, rebuild: Callable[[], Tensor]) -> saved_tensors_hooks:
    """Has autograd forget `tensor`, whoever saves it, and rebuild it when the backward pass asks.

    Inside it, views of `tensor` are saved as their place in it. `rebuild` must give the same values and layout.
    """
    hooks = _Hooks(tensor, rebuild)
    return saved_tensors_hooks(hooks.pack, hooks.unpack)


class _Hooks:
    """Only the saved tensors refer to this, so what it rebuilt is freed with the last of them."""

    def __init__(self, tensor: Tensor, rebuild: Callable[[], Tensor]) -> None:
        self._storage, self._dtype = weakref.ref(tensor.untyped_storage()), tensor.dtype
        self._rebuild = rebuild
        self._rebuilt: Tensor | None = None

    def pack(self, saved: Tensor) -> Any:
        if saved.layout == torch.strided and saved.dtype == self._dtype and saved.untyped_storage() is self._storage():
            return saved.shape, saved.stride(), saved.storage_offset()
        return saved.detach()  # An op's own output would otherwise form a cycle with its node.

    def unpack(self, packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        if self._rebuilt is None:
            self._rebuilt = self._rebuild()
        return self._rebuilt.as_strided(*packed)
