"""The HSTU layer: two ops, with an attention between them."""

from typing import TYPE_CHECKING, Literal, get_args

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from recbench.errors import UsageError
from recbench.kernels import Attention, JaggedMask, LayerOps
from recbench.kernels.layer import Exchange, LayerSettings, LayerWeights
from recbench.models.hstu_bias import PAPER_DEVIATION

if TYPE_CHECKING:
    from recbench.models.hstu import HSTUConfig

Recompute = Literal["none", "selective", "layer"]


class HSTULayer(nn.Module):
    def __init__(
        self, config: "HSTUConfig", attention: Attention, scale: float, ops: LayerOps, recompute: Recompute = "none"
    ) -> None:
        super().__init__()
        if recompute not in get_args(Recompute):
            raise UsageError(f"recompute is one of {', '.join(get_args(Recompute))}, not {recompute!r}.")
        inner = config.heads * config.head_dim
        self.heads, self.dropout = config.heads, config.dropout
        self.attention, self.scale, self.ops, self.recompute = attention, scale, ops, recompute
        self.exchange = Exchange()
        # These only hold the weights. The ops do the computing.
        self.input_norm = nn.LayerNorm(config.width)
        self.uvqk = nn.Linear(config.width, 4 * inner)
        self.attention_norm = nn.LayerNorm(inner)
        self.output = nn.Linear(inner, config.width, bias=False)
        if config.variant == "paper":
            self._start_as_in_the_paper()

    def forward(self, x: Tensor, mask: JaggedMask) -> Tensor:
        """[tokens, width] to the same."""
        if self.recompute == "layer" and torch.is_grad_enabled():
            return checkpoint(self._forward, x, mask, use_reentrant=False)
        return self._forward(x, mask)

    def _start_as_in_the_paper(self) -> None:
        """It has no weights in its norms and no b1. They stay at 1 and 0, so that the same ops serve."""
        nn.init.normal_(self.uvqk.weight, std=PAPER_DEVIATION)
        nn.init.zeros_(self.uvqk.bias).requires_grad_(False)
        nn.init.xavier_uniform_(self.output.weight)
        for norm in (self.input_norm, self.attention_norm):
            norm.requires_grad_(False).eps = 1e-6

    def _forward(self, x: Tensor, mask: JaggedMask) -> Tensor:
        first, uvqk, second = self.input_norm, self.uvqk, self.attention_norm
        weights = LayerWeights(
            first.weight, first.bias, uvqk.weight, uvqk.bias, second.weight, second.bias, self.output.weight
        )
        selective = self.recompute == "selective" and torch.is_grad_enabled()
        settings = LayerSettings(self.heads, first.eps, self.dropout if self.training else 0, selective, self.exchange)
        projection = self.ops.project(x, weights, settings)
        with projection.saving:
            attended = self.attention(projection.q, projection.k, projection.v, mask, self.scale)
        return self.ops.output(attended.flatten(1), projection, weights, settings)


class HSTULayers(nn.ModuleList):
    def forward(self, x: Tensor, mask: JaggedMask) -> Tensor:
        for layer in self:
            x = layer(x, mask)
        return x
