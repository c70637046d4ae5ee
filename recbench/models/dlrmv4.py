"""MLPerf's DLRMv4: an HSTU ranker with Meta's layer, and one token for each event.

context  = Linear(row), for each contextual feature
event    = MLP(item) + MLP([its other features]) + MLP(action)
X        = layers(Dropout(token · √width + position + age))
user     = LN(Linear([X of the candidate, the time of day and of the week]))
logit    = head(user ⊙ MLP([the candidate's item, and its other features]))
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recbench.data import SequenceSchema
from recbench.data.schema import ACTION, ITEM
from recbench.errors import UsageError, require_at_least
from recbench.kernels import Attention, LayerOps
from recbench.kernels.jagged import joined
from recbench.kernels.layer import Term
from recbench.models.hstu import Encoder, HSTUConfig, HSTULayer, HSTULayers, Recompute, fit_for_products
from recbench.models.hstu_tasks import Ranker
from recbench.models.hstu_tokens import (
    MAX_AGE_BUCKET,
    Lifted,
    PositionEncoding,
    Sequences,
    TokenLayout,
    candidate_places,
    distinct_indices,
    item_count,
    most_tokens,
)

_MAX_ACTION_BITS = 12
_ACTION_DEVIATION = 0.1
_TURN = 6.28
"""The reference's 2π."""


@dataclass(frozen=True)
class DLRMv4Config:
    """The dense part of DLRMv4. The defaults are MLPerf's.

    Args:
        layers: Number of HSTU layers.
        width: Width of the residual stream.
        heads: Attention heads.
        head_dim: Width of each head.
        dropout: Applied in each layer, before its second product.
        input_dropout: Applied to the tokens.
        input_hidden: Hidden width of the MLPs that make an event's token.
        head_hidden: Hidden width of the candidate's tower, and of the head.
        action_dim: Width of the vector of each action bit.
        timed: Whether tokens get their age, and the head the time of day and of the week. It needs timestamps.
        last_age: The last bucket of the ages, which are square roots of minutes.
        attention_divisor: Divides the attention's output. Leave it out for the tokens of the batch's longest sequence.
        loss_weight: Multiplies the loss.
    """

    layers: int = 3
    width: int = 512
    heads: int = 4
    head_dim: int = 128
    dropout: float = 0.1
    input_dropout: float = 0.2
    input_hidden: int = 256
    head_hidden: int = 512
    action_dim: int = 8
    timed: bool = True
    last_age: int = MAX_AGE_BUCKET
    attention_divisor: int | None = None
    loss_weight: float = 0.2

    def __post_init__(self) -> None:
        self.of_layers()
        require_at_least(1, input_hidden=self.input_hidden, head_hidden=self.head_hidden, action_dim=self.action_dim)
        require_at_least(0, last_age=self.last_age, loss_weight=self.loss_weight)
        if not 0 <= self.input_dropout < 1:
            raise UsageError(f"input_dropout must be at least 0 and under 1, not {self.input_dropout}.")

    def of_layers(self) -> HSTUConfig:
        shape = self.layers, self.width, self.heads, self.head_dim, self.dropout, "time" if self.timed else "position"
        return HSTUConfig(*shape, attention_divisor=self.attention_divisor, variant="meta")  # type: ignore[arg-type]


class DLRMv4Encoder(Encoder):
    def __init__(
        self,
        config: DLRMv4Config,
        schema: SequenceSchema,
        dims: Mapping[str, int],
        attention: Attention,
        ops: LayerOps,
        recompute: Recompute = "none",
        fp8: bool = False,
    ) -> None:
        _check_data(config, schema)
        # An action has no token of its own, and the mask is plainly causal.
        features = tuple(feature for feature in schema.features if feature.name != ACTION)
        super().__init__(config.of_layers(), replace(schema, features=features, causal_context=True))
        width, hidden, side = config.width, config.input_hidden, tuple(schema.of_events)
        self.inputs = [(ITEM,), *([side] if side else []), *([(ACTION,)] if ACTION in dims else [])]

        self.context = _Linears([dims[name] for name in schema.context], width) if schema.context else None
        self.item_mlp = _mlp(dims[ITEM], hidden, width)
        self.side_mlp = _mlp(sum(dims[name] for name in side), hidden, width) if side else None
        self.action_mlp = None
        if action_width := dims.get(ACTION, schema.action_bits * config.action_dim):
            self.action_mlp = _mlp(action_width, hidden, width)
            self.candidate_action = nn.Parameter(_ACTION_DEVIATION * torch.randn(1, action_width))
        if schema.action_bits:
            self.action_vectors = nn.Parameter(_ACTION_DEVIATION * torch.randn(schema.action_bits, config.action_dim))
        self.encoding = PositionEncoding(width, most_tokens(self.schema), config.timed, config.last_age)
        self.dropout = nn.Dropout(config.input_dropout)
        scale = 1 / config.attention_divisor if config.attention_divisor else None
        self.layers = HSTULayers(
            HSTULayer(self.config, attention, scale, ops, recompute, fp8) for _ in range(config.layers)
        )

    def forward(self, batch: Sequences, rows: Mapping[str, Tensor]) -> Tensor:
        """[candidates, width]"""
        schema, scale = self.schema, self.config.width**0.5
        layout = TokenLayout(batch, item_count(batch, rows[ITEM]), schema, window=None, target_group=1, timed=False)
        indices = distinct_indices(batch, len(self.inputs))

        context = [Lifted(self.context([rows[name] for name in schema.context]))] if self.context else []
        terms = [layout.term([Lifted(self.item_mlp(rows[ITEM]), indices[0]), *context], scale)]
        if self.side_mlp is not None:
            side = self.side_mlp(joined([rows[name] for name in schema.of_events], dim=1))
            terms.append(layout.term([Lifted(side, indices[1])], scale))
        if self.action_mlp is not None:
            actions = self._joined_bits(batch) if schema.action_bits else Lifted(rows[ACTION], indices[-1])
            terms.append(self._action_term(layout, actions, scale))
        terms.append(self.encoding.position_from_the_end(layout, len(schema.context)))
        if batch.timestamps is not None and self.reads_times():
            own, last = layout.times(batch.timestamps)
            terms.append(self.encoding.age(last - own.masked_fill(layout.places < len(schema.context), 0)))
        return self.encode(self.embed(terms), layout)

    def _joined_bits(self, batch: Sequences) -> Lifted:
        """Each bit times its vector, side by side: for each event, or once for each combination of bits."""
        assert batch.action_bits is not None
        own, count = batch.action_bits.long(), len(self.action_vectors)
        actions = own if batch.distinct is None else torch.arange(2**count, device=own.device)
        bits = actions[:, None] >> torch.arange(count, device=own.device) & 1
        return Lifted((bits[..., None] * self.action_vectors).flatten(1), None if batch.distinct is None else own)

    def _action_term(self, layout: TokenLayout, actions: Lifted, scale: float) -> Term:
        """A candidate's action is not known yet, so all have one that is learned."""
        assert self.action_mlp is not None
        count, lifted = len(actions.rows), self.action_mlp(torch.cat([actions.rows, self.candidate_action]))
        indices = torch.arange(count, device=lifted.device) if actions.indices is None else actions.indices
        term = layout.term([Lifted(lifted, indices)], scale)
        return term._replace(indices=term.indices.masked_fill(layout.places >= layout.history_ends(), count))


class DLRMv4Model(Ranker):
    def __init__(self, config: DLRMv4Config, encoder: DLRMv4Encoder, dims: Mapping[str, int]) -> None:
        super().__init__(encoder, config.loss_weight)
        width, hidden, schema = config.width, config.head_hidden, encoder.schema
        self.user_linear = nn.Linear(width + 4 * config.timed, width)
        self.user_norm = _LayerNorm(width)
        self.tower = _mlp(sum(dims[name] for name in (ITEM, *schema.of_events)), hidden, width)
        self.head = _mlp(width, hidden, schema.tasks)[:-1]

    def logits(self, batch: Sequences, embeddings: Mapping[str, Tensor]) -> Tensor:
        encoder, rows = self.encoder, fit_for_products(embeddings)
        user = encoder(batch, rows)
        items = candidate_places(batch, batch.item_counts.cumsum(0), item_count(batch, rows[ITEM]))
        if batch.timestamps is not None and encoder.reads_times():
            user = torch.cat([user, _clock_hands(batch.timestamps[items]).to(user.dtype)], dim=1)
        candidate = [
            rows[name].index_select(0, items if indices is None else indices[items])
            for names, indices in zip(encoder.inputs, distinct_indices(batch, len(encoder.inputs)), strict=True)
            for name in names
            if name != ACTION
        ]
        return self.head(self.user_norm(self.user_linear(user)) * self.tower(joined(candidate, dim=1)))


def _clock_hands(seconds: Tensor) -> Tensor:
    """[times, 4]: the cosine and the sine for the hour of the day, and for the day of the week."""
    hours = seconds // 3600
    angles = _TURN * torch.stack([hours % 24 / 24, hours // 24 % 7 / 7], dim=1)
    return torch.stack([angles.cos(), angles.sin()], dim=2).flatten(1)


def _mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(_linear(inputs, hidden), _Swish(hidden), _linear(hidden, outputs), _LayerNorm(outputs))


def _linear(inputs: int, outputs: int) -> nn.Linear:
    """New rows are small. After a norm, torch's random bias would drown them, and every event would look alike."""
    linear = nn.Linear(inputs, outputs)
    nn.init.xavier_uniform_(linear.weight)
    nn.init.zeros_(linear.bias)
    return linear


class _Linears(nn.Module):
    """One for each input, in one product. The narrower inputs are padded with zeros."""

    def __init__(self, inputs: list[int], outputs: int) -> None:
        super().__init__()
        linears = [nn.Linear(each, outputs) for each in inputs]
        self.weight = nn.Parameter(_stacked([each.weight for each in linears]).transpose(1, 2).contiguous())
        self.bias = nn.Parameter(torch.stack([each.bias for each in linears]))

    def forward(self, inputs: list[Tensor]) -> Tensor:
        """Their results, one after another."""
        return torch.baddbmm(self.bias[:, None], _stacked(inputs), self.weight).flatten(0, 1)


def _stacked(parts: list[Tensor]) -> Tensor:
    width = max(each.shape[1] for each in parts)
    return torch.stack([each if each.shape[1] == width else F.pad(each, (0, width - each.shape[1])) for each in parts])


class _LayerNorm(nn.LayerNorm):
    """Keeps its input's type, where autocast would widen it to float32."""

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return F.layer_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.bias.to(x.dtype), self.eps)


class _Swish(_LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return x * super().forward(x).sigmoid()


def _check_data(config: DLRMv4Config, schema: SequenceSchema) -> None:
    if not schema.candidates:
        raise UsageError(
            "DLRMv4 scores candidates, and this data has none. Set data.candidates, or a log's data.columns.label."
        )
    if config.timed and not schema.timestamps:
        raise UsageError("The data has no timestamps. Set model.network.timed to false.")
    if schema.action_bits and schema.tokens_per_item > 1:
        raise UsageError("DLRMv4 takes actions as bits or as the feature `action`, and this data has both. Remove one.")
    if schema.action_bits > _MAX_ACTION_BITS:
        raise UsageError(
            f"DLRMv4 takes up to {_MAX_ACTION_BITS} action bits, not {schema.action_bits}. "
            "Give the actions as the ids of the feature `action`."
        )
