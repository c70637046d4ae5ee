"""Data-parallel tables: every rank has all the rows, and DDP averages their gradients."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchrec import KeyedJaggedTensor
from torchrec.distributed.types import NoWait

from recbench.embeddings.config import TableOptimizer
from recbench.embeddings.shards import Shard
from recbench.embeddings.specs import TableSpec
from recbench.kernels.tables.plain_rows import stepped
from recbench.kernels.tables.rows import Layout


class ReplicatedCollection(nn.Module):
    """TorchRec's own would leave these tables to the dense optimizer, and cannot look sequences up on a CPU."""

    def __init__(self, specs: list[TableSpec], pooled: bool, optimizer: TableOptimizer) -> None:
        super().__init__()
        self.specs, self._pooled, self._optimizer = specs, pooled, optimizer
        self.weights = nn.ParameterList(torch.empty(spec.rows, spec.dim, device="meta") for spec in specs)

    def initialize(self, seed: int) -> None:
        self._states = []
        for spec, weights in zip(self.specs, self.weights, strict=True):
            Shard(spec, seed, 0, 0, weights).fill()
            words = Layout(spec.dim, torch.float32, self._optimizer.name).state_words
            self._states.append(weights.new_zeros(spec.rows, words))

    def forward(self, features: KeyedJaggedTensor) -> Any:
        found = {}
        for spec, weights in zip(self.specs, self.weights, strict=True):
            jagged = features[spec.name]
            ids, offsets, factors = jagged.values(), jagged.offsets(), jagged.weights_or_none()
            if self._pooled:
                found[spec.name] = F.embedding_bag(
                    ids,
                    weights,
                    offsets.to(ids.dtype),
                    mode="sum",
                    per_sample_weights=factors,
                    include_last_offset=True,
                )
            else:
                found[spec.name] = F.embedding(ids, weights)
        return NoWait(found)

    @torch.no_grad()
    def step(self, number: int) -> None:
        """After the backward pass. As in the other tables, only rows with a gradient move."""
        for weights, state in zip(self.weights, self._states, strict=True):
            if weights.grad is not None:
                touched = weights.grad.any(dim=1, keepdim=True)
                results = stepped(weights, state, weights.grad, self._optimizer.rule(number))
                for old, new in zip((weights, state), results, strict=True):
                    old.copy_(torch.where(touched, new, old))
                weights.grad = None

    def live_state(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for spec, weights, state in zip(self.specs, self.weights, self._states, strict=True):
            tensors |= {f"{spec.name}.weight": weights.data, f"{spec.name}.optimizer": state}
        return {name: tensor for name, tensor in tensors.items() if tensor.numel()}
