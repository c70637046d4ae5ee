"""DLRM, from TorchRec's parts."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchrec.models.dlrm import DenseArch, InteractionArch, OverArch
from torchrec.modules.crossnet import LowRankCrossNet

from recbench.data import ClickBatch
from recbench.data.lookups import side_by_side
from recbench.errors import UsageError, require_at_least
from recbench.kernels.jagged import joined
from recbench.models.base import Model, Output, Work, common_dim


@dataclass(frozen=True)
class DLRMConfig:
    """The dense part of DLRM.

    Args:
        bottom: Hidden widths of the MLP on the dense features. Except under `concat`, a last layer of the
            tables' dim is added.
        top: Hidden widths of the MLP after the interaction. A last layer with a logit for each task is added.
        interaction: `dot` takes all pairwise dot products; `dcn` is DCNv2's low-rank cross network;
            `concat` only joins the vectors, and so takes tables of any dims.
        cross_layers: Layers of the cross network.
        cross_rank: Rank of each cross layer.
    """

    bottom: list[int] = field(default_factory=lambda: [512, 256])
    top: list[int] = field(default_factory=lambda: [1024, 1024, 512, 256])
    interaction: Literal["dot", "dcn", "concat"] = "dot"
    cross_layers: int = 3
    cross_rank: int = 512

    def __post_init__(self) -> None:
        require_at_least(1, cross_layers=self.cross_layers, cross_rank=self.cross_rank)
        if not self.top or min(*self.bottom, *self.top, 1) < 1:
            raise UsageError("model.network.top needs at least one layer, and every width must be positive.")
        if self.interaction == "concat" and not self.bottom:
            raise UsageError("With the interaction `concat`, model.network.bottom needs at least one layer.")


class CrossNet(LowRankCrossNet):
    """TorchRec's adds each float32 bias by itself, which under autocast widens every sum and product after it."""

    def forward(self, x0: Tensor) -> Tensor:
        x = x0
        for down, up, bias in zip(self.V_kernels, self.W_kernels, self.bias, strict=True):
            x = x0 * F.linear(F.linear(x, down), up, bias) + x
        return x


class DLRMModel(Model):
    def __init__(
        self, config: DLRMConfig, dense_features: int, dims: Mapping[str, int], tasks: int = 1, narrow: bool = False
    ) -> None:
        """With `narrow`, the cross network stays in the type of its matrix products."""
        super().__init__()
        self.features = list(dims)
        concat, vectors = config.interaction == "concat", len(dims) + 1
        dim = config.bottom[-1] if concat else common_dim(dims, f"DLRM's {config.interaction} interaction")
        self.bottom = DenseArch(dense_features, config.bottom if concat else [*config.bottom, dim])
        self.interaction: nn.Module = nn.Identity()
        if concat:
            width, interaction_products = dim + sum(dims.values()), 0
        elif config.interaction == "dot":
            width = dim + vectors * (vectors - 1) // 2
            self.interaction = InteractionArch(len(dims))
            interaction_products = vectors * vectors * dim
        else:
            width = vectors * dim
            # Not TorchRec's wrapper of it, which fails on an empty batch.
            crossnet = (CrossNet if narrow else LowRankCrossNet)(width, config.cross_layers, config.cross_rank)
            self.interaction = nn.Sequential(OrderedDict(crossnet=crossnet))
            interaction_products = config.cross_layers * 2 * width * config.cross_rank
        self.top = OverArch(width, [*config.top, tasks])

        # Backward repeats each matrix product twice, except the first, whose input needs no gradient.
        layers = [layer.weight.numel() for layer in self.modules() if isinstance(layer, nn.Linear)]
        self.flops_per_sample = 2 * (3 * (sum(layers) + interaction_products) - layers[0])

    def forward(self, batch: ClickBatch, embeddings: Mapping[str, Tensor]) -> Output:
        dense = self.bottom(batch.dense)  # [samples, dim]
        sparse = side_by_side(embeddings, self.features)
        if isinstance(self.interaction, InteractionArch):
            vectors = joined(sparse, dim=1).to(dense.dtype).unflatten(1, (len(self.features), dense.shape[1]))
            features = self.interaction(dense, vectors)
        else:
            features = self.interaction(torch.cat([dense, *(each.to(dense.dtype) for each in sparse)], dim=1))
        logits = self.top(features).float()  # [samples, tasks]
        labels, weights = batch.labels.view_as(logits), None if batch.weights is None else batch.weights[:, None]
        loss = F.binary_cross_entropy_with_logits(logits, labels, weights, reduction="sum")
        return Output(loss, labels.numel(), logits, labels)

    def work(self, batch: ClickBatch) -> Work:
        return Work(samples=len(batch.labels), flops=len(batch.labels) * self.flops_per_sample)
