"""Runs a training step on tensors that have shapes but no memory, and follows how much they would take."""

import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from recbench.data import Batch
from recbench.embeddings import Tables
from recbench.errors import UsageError
from recbench.kernels import FusedOps, TritonAttention
from recbench.models.hstu import HSTULayer, RelativeAttention
from recbench.parallel.dense import Parallelism
from recbench.parallel.ring import RingAttention
from recbench.planning.fake_ops import FakeMesh, FusedAttention, FusedDropout, MetaRing, UnlaunchedOps
from recbench.planning.loads import load_of
from recbench.training import RecModule
from recbench.training.models import HSTUModule


class StepTrace(NamedTuple):
    load: float
    """The batch's tokens, or for a model without any its samples."""
    live_bytes: np.ndarray
    """After each operation."""
    bytes_sent: float
    """By tensor and context parallelism."""


class Activations(NamedTuple):
    """Each operation's live memory is linear in the load, so two traces give it for any."""

    light: StepTrace
    heavy: StepTrace

    def peak_bytes(self, load: float) -> float:
        light, heavy = self.light.live_bytes, self.heavy.live_bytes
        if len(light) != len(heavy):  # The model chooses its operations by the batch.
            light, heavy = light.max(), heavy.max()
        return float(np.max(self._at(load, light, heavy)))

    def bytes_sent(self, load: float) -> float:
        return self._at(load, self.light.bytes_sent, self.heavy.bytes_sent)

    def _at(self, load: float, light: Any, heavy: Any) -> Any:
        if self.light.load == self.heavy.load:
            return heavy * load / max(1, self.heavy.load)
        return heavy + (heavy - light) * (load - self.heavy.load) / (self.heavy.load - self.light.load)


class DenseModel:
    """One rank's part of everything but the tables."""

    def __init__(self, module: RecModule, tables: Tables, parallelism: Parallelism, ranks: int, mixed: bool) -> None:
        self._tables, self._mixed = tables, mixed
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)
        if isinstance(module, HSTUModule):
            if module.network.variant != "paper":  # Whose attention is plain PyTorch, and is followed as it is.
                _check_attention(module, parallelism)
                module.attention = FusedAttention(workspace=mixed and not getattr(module.attention, "portable", False))
            if module.ops is None or isinstance(module.ops, FusedOps):
                module.ops = UnlaunchedOps()
        dims = {name: spec.dim for name, spec in tables.specs.items()}
        with self._fake:
            self.model = module.configured_model(module.data.schema, dims, torch.device("cpu"))
            parallelism.check(self.model, ranks)
            self._mesh = FakeMesh(ranks, parallelism.context.size, parallelism.tensor.size)
            self._split_weights = parallelism.apply(self.model, self._mesh)
            for layer in self.model.modules():
                if isinstance(layer, HSTULayer) and isinstance(ring := layer.attention, RingAttention):
                    layer.attention = MetaRing(ring.kernel, self._mesh, ring.config)
                elif isinstance(layer, RelativeAttention):
                    layer.paddings["cpu"] = layer.paddings["cuda"]
            for weight in self.model.parameters():
                weight.grad = torch.zeros_like(weight)  # So that they do not count as activations.
        sizes = {name: weight.numel() * weight.itemsize for name, weight in self.model.named_parameters()}
        self.weight_bytes = sum(sizes.values())
        self.replicated_bytes = sum(size for name, size in sizes.items() if name not in self._split_weights.splits)

    def trace(self, batch: Batch) -> StepTrace:
        shapes, sent_before = self._embedding_shapes(batch), self._mesh.bytes_sent
        try:
            with self._fake:
                embeddings = {name: torch.empty(shape, requires_grad=True) for name, shape in shapes.items()}
                with _LiveBytes([*embeddings.values(), *self._weights_and_gradients()]) as live:
                    with torch.autocast("cpu", torch.bfloat16, self._mixed), FusedDropout():
                        loss = self.model(batch, embeddings).loss_sum
                    loss.backward()
                    self._split_weights.after_backward()
        except RuntimeError as error:
            raise UsageError(
                f"Cannot follow {type(self.model).__name__} on tensors without values: it must not read them, nor take "
                f"shapes from them. {type(error).__name__}: {str(error).splitlines()[0]}"
            ) from None
        return StepTrace(
            load_of(self.model.work(batch)), np.array(live.timeline, float), self._mesh.bytes_sent - sent_before
        )

    def _weights_and_gradients(self) -> list[Tensor]:
        return [each for weight in self.model.parameters() for each in (weight, weight.grad) if each is not None]

    def _embedding_shapes(self, batch: Batch) -> Mapping[str, tuple[int, int]]:
        return {
            name: (ids.stride() if self._tables.pooled else count, self._tables.specs[name].dim)
            for ids in (batch.ids, batch.weighted_ids)
            if ids is not None
            for name, count in zip(ids.keys(), ids.length_per_key(), strict=True)
        }


def _check_attention(module: HSTUModule, parallelism: Parallelism) -> None:
    """What a run would refuse on any GPU."""
    attention = module.attention or TritonAttention()
    if isinstance(attention, TritonAttention):
        attention.check_head_dim(module.network.head_dim)
    else:
        warnings.warn(f"{type(attention).__name__} is planned as a fused attention. It may need more.", stacklevel=1)
    if parallelism.context.size > 1:
        attention.blocks()


class _LiveBytes(TorchDispatchMode):
    def __init__(self, uncounted: list[Tensor]) -> None:
        super().__init__()
        self.timeline = [0]
        self._total = 0
        self._known = weakref.WeakSet(tensor.untyped_storage() for tensor in uncounted)

    def __torch_dispatch__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        for storage in (each.untyped_storage() for each in tree_leaves(result) if isinstance(each, Tensor)):
            if storage not in self._known:
                self._known.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
                self.timeline.append(self._total)
        return result

    def _add(self, size: int) -> None:
        self._total += size
