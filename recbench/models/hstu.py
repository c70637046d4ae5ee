"""The HSTU encoder (Zhai et al., 2024), in NVIDIA's variant, Meta's or the paper's, on jagged batches.

`HSTU` turns looked-up rows into tokens, and passes them through a stack of `HSTULayer`s. The order of the tokens is in
`hstu_tokens.py`, and the heads and losses are in `hstu_tasks.py`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, cast, get_args

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recbench.data import SequenceBatch, SequenceSchema
from recbench.data.distinct import Groups
from recbench.data.schema import ACTION, ITEM
from recbench.errors import UsageError, require_at_least
from recbench.kernels import Attention, JaggedMask, LayerOps, PaddedMask
from recbench.kernels.jagged import TIGHT_PADDING, Padding, attend_padded
from recbench.kernels.layer import Exchange, LayerSettings, LayerWeights, Scales, Term
from recbench.kernels.layer.ops import recomputed
from recbench.models.base import SampleWork, Work, common_dim
from recbench.models.hstu_tokens import (
    Lifted,
    PaddedSequences,
    PositionEncoding,
    Sequences,
    TokenLayout,
    distinct_indices,
    item_count,
    most_tokens,
)

Recompute = Literal["none", "selective", "layer"]

FEWEST_ROWS = 3
"""Of a padded batch's tensors. torch.compile compiles anew for a size of 0 or 1, and some ops drop a row."""
_PAPER_DEVIATION = 0.02
_LAST_TIME_BUCKET = 128
_TIME_BUCKET_WIDTH = 0.301


@dataclass(frozen=True)
class HSTUConfig:
    """The encoder.

    Args:
        layers: Number of HSTU layers.
        width: Width of the residual stream. MLPs lift the embeddings to it.
        heads: Attention heads.
        head_dim: Width of each head.
        dropout: Applied to the input, and to each layer's gated output.
        encoding: `position` counts tokens from the start. `time` counts them from the end, and adds their age.
        window: How many positions back a token sees. Leave it out for all.
        target_group: Candidate tokens see each other only within groups of this size.
        attention_divisor: Divides the attention's output. Leave it out for the data's most tokens a sequence.
        variant: `paper` takes the item's row as its token, has no weights in its norms, and adds a relative bias to
            the attention's scores. `meta` has Meta's production layer, as DLRMv4 does.
        time_bias: Whether that bias has a part for time. Leave it out to have one if the data has timestamps.
    """

    layers: int = 2
    width: int = 128
    heads: int = 2
    head_dim: int = 64
    dropout: float = 0.2
    encoding: Literal["position", "time", "none"] = "position"
    window: int | None = None
    target_group: int = 1
    attention_divisor: int | None = None
    variant: Literal["nvidia", "paper", "meta"] = "nvidia"
    time_bias: bool | None = None

    def __post_init__(self) -> None:
        require_at_least(1, layers=self.layers, width=self.width, heads=self.heads, head_dim=self.head_dim)
        require_at_least(1, target_group=self.target_group, attention_divisor=self.attention_divisor)
        require_at_least(0, window=self.window)
        if not 0 <= self.dropout < 1:
            raise UsageError(f"dropout must be at least 0 and under 1, not {self.dropout}.")
        if self.time_bias and self.variant != "paper":
            raise UsageError("Only the paper's variant has a time_bias. Set variant to paper, or encoding to time.")


class Encoder(nn.Module):
    """Layers over the tokens of a schema's sequences. A subclass says what a token is the sum of."""

    layers: "HSTULayers"
    dropout: nn.Dropout
    inputs: Groups
    """The features that each input MLP reads. A batch may have only their distinct ids."""

    def __init__(self, config: HSTUConfig, schema: SequenceSchema) -> None:
        super().__init__()
        self.config, self.schema = config, schema
        self.candidates_only = False
        """Whether the last layer computes the candidates' outputs alone. That changes no result."""

    def embed(self, terms: list[Term]) -> Tensor:
        """The tokens, in the type of the first term."""
        ops, dropout = cast(HSTULayer, self.layers[0]).ops, self.dropout.p if self.training else 0
        # torch.compile makes a kernel of its own from the plain formula.
        embed = LayerOps.embed if torch.compiler.is_compiling() and not ops.compilable else type(ops).embed
        return embed(ops, terms, dropout, terms[0].rows.dtype)

    def encode(self, x: Tensor, layout: TokenLayout) -> Tensor:
        """The output at each candidate's item token, or without candidates at every item's: [items, width]."""
        inputs = (x, layout.mask, layout.candidates()) if self.candidates_only else (x, layout.mask)
        is_left_out = torch.compiler.is_compiling() and not self.layers.compilable()
        x = _uncompiled(self.layers, *inputs) if is_left_out else self.layers(*inputs)
        if self.candidates_only:
            return x
        return layout.of_candidates(x) if self.schema.candidates else layout.of_items(x)

    def reads_times(self) -> bool:
        return self.config.encoding == "time"

    def pad(self, batch: SequenceBatch, room: Callable[[int], int]) -> tuple[PaddedSequences, dict[str, int]]:
        """The part of the batch that the encoder reads, and each feature's rows."""
        schema, counts = self.schema, batch.host_item_counts
        if (longest := counts.max(initial=0)) > schema.max_items:
            raise UsageError(
                f"A sequence has {longest} items, but the data's schema allows {schema.max_items}, and padding relies "
                "on that. Raise its max_items, or turn off model.cuda_graph and model.compile."
            )
        items, sequences = room(max(int(counts.sum()), FEWEST_ROWS)), max(len(counts), FEWEST_ROWS)
        rows = {name: items for names in self.inputs for name in names} | dict.fromkeys(schema.context, sequences)
        timestamps = batch.timestamps if self.reads_times() else None
        return PaddedSequences(
            with_zeros(batch.item_counts, sequences),
            with_zeros(batch.candidate_counts, sequences),
            None if timestamps is None else with_zeros(timestamps, items),
            action_bits=None if batch.action_bits is None else with_zeros(batch.action_bits, items),
        ), rows

    def work(self, batch: SequenceBatch) -> Work:
        flops, tokens = self.sample_work(batch)
        return Work(len(tokens), float(flops.sum()), int(tokens.sum()))

    def sample_work(self, batch: SequenceBatch) -> SampleWork:
        """What is needed, whether or not the rest is skipped."""
        context, per_item = len(self.schema.context), self.schema.tokens_per_item
        targets = batch.host_candidate_counts * per_item
        history = batch.host_item_counts * per_item - targets
        if self.schema.causal_context:
            context, history = 0, context + history
        scored = batch.host_candidate_counts if self.schema.candidates else None
        return SampleWork(hstu_flops(self.config, context, history, targets, scored), context + history + targets)


class HSTU(Encoder):
    def __init__(
        self,
        config: HSTUConfig,
        schema: SequenceSchema,
        dims: Mapping[str, int],
        attention: Attention | None,
        ops: LayerOps,
        recompute: Recompute = "none",
        fp8: bool = False,
    ) -> None:
        """The paper's variant takes no `attention`, as each of its layers has its own."""
        super().__init__(config, schema)
        paper = config.variant == "paper"
        if paper:
            _check_paper_variant(config, schema, dims)
        if config.encoding == "time" and not schema.timestamps:
            raise UsageError("The data has no timestamps. Set model.network.encoding to position.")
        self.per_item = [ITEM, ACTION][: schema.tokens_per_item]
        self.inputs = [(name,) for name in (*self.per_item, *schema.of_events)]
        item_dim = common_dim({name: dims[name] for name in self.per_item}, "HSTU")
        self.item_lift = FirstColumns(config.width) if paper else _lift(item_dim, config.width)
        self.context_lifts = nn.ModuleList(_lift(dims[name], config.width) for name in schema.context)
        self.event_lifts = nn.ModuleList(nn.Linear(dims[name], config.width, bias=False) for name in schema.of_events)

        # Fixed by the data's limit, not by the batch, so that a sequence's output does not depend on its batch.
        max_tokens = most_tokens(schema)
        scale = 1 / (config.attention_divisor or max_tokens)
        self.encoding = None
        if config.encoding != "none":
            self.encoding = PositionEncoding(config.width, max_tokens, timed=config.encoding == "time")
        self.dropout = nn.Dropout(config.dropout)
        self.timed = paper and schema.timestamps and config.time_bias is not False
        self.layers = HSTULayers(
            HSTULayer(config, attention or RelativeAttention(max_tokens, self.timed), scale, ops, recompute, fp8)
            for _ in range(config.layers)
        )

    def forward(self, batch: Sequences, embeddings: Mapping[str, Tensor]) -> Tensor:
        config, items = self.config, item_count(batch, embeddings[ITEM])
        layout = TokenLayout(batch, items, self.schema, config.window, config.target_group, self.timed)
        places, scale = [], 1.0
        if self.encoding is not None:
            places, scale = self.encoding(layout, batch.timestamps), config.width**0.5
        if config.variant != "paper":
            return self.encode(self.embed([*self._lifted(batch, layout, embeddings, scale), *places]), layout)
        # Its rows are in their tokens' order already, and so small a model is bound by its launches.
        x = self.item_lift(_widened(embeddings[ITEM])) * scale
        return self.encode(self.dropout(sum((rows.index_select(0, at) for rows, at, _ in places), x)), layout)

    def reads_times(self) -> bool:
        return self.timed or super().reads_times()

    def _lifted(self, batch: Sequences, layout: TokenLayout, rows: Mapping[str, Tensor], scale: float) -> list[Term]:
        rows, schema = fit_for_products(rows), self.schema
        indices = dict(zip(self.inputs, distinct_indices(batch, len(self.inputs)), strict=True))
        parts = [Lifted(self.item_lift(rows[name]), indices[name,]) for name in self.per_item]
        parts += [Lifted(lift(rows[name])) for name, lift in zip(schema.context, self.context_lifts, strict=True)]
        events = zip(schema.of_events, self.event_lifts, strict=True)
        added = [[Lifted(lift(rows[name]), indices[name,])] for name, lift in events]  # To the items' tokens alone.
        return [layout.term(each, scale) for each in (parts, *added)]


def with_zeros(values: Tensor, size: int) -> Tensor:
    return values if len(values) == size else F.pad(values, (0, size - len(values)))


def fit_for_products(embeddings: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Rows may be in bf16, and only autocast would fit them to the weights."""
    if torch.is_autocast_enabled(embeddings[ITEM].device.type):
        return embeddings
    return {name: _widened(rows) for name, rows in embeddings.items()}


def _widened(rows: Tensor) -> Tensor:
    return rows.float() if rows.dtype == torch.bfloat16 else rows


@torch.compiler.disable
def _uncompiled(layers: nn.Module, *inputs: Any) -> Tensor:
    """One graph break for all layers. A break within their loop would make torch.compile give up on the caller."""
    x = layers(*inputs)
    torch._dynamo.maybe_mark_dynamic(x, 0)
    return x


class HSTULayers(nn.ModuleList):
    """A module of its own, so that tensor and context parallelism can replace it."""

    def forward(self, x: Tensor, mask: JaggedMask, candidates: Tensor | None = None) -> Tensor:
        """All tokens' outputs, or those of the `candidates`, which are the first token of each."""
        return self.run(x, mask, None if candidates is None else Scored(candidates, candidates))

    def run(self, x: Tensor, mask: JaggedMask, scored: "Scored | None") -> Tensor:
        *earlier, last = self
        for layer in earlier:
            x = layer(x, mask)
        return last(x, mask) if scored is None else last(x, mask, scored)

    def compilable(self) -> bool:
        layer = cast(HSTULayer, self[0])
        return layer.ops.compilable and layer.attention.compilable


class Scored(NamedTuple):
    """The tokens whose outputs are needed."""

    rows: Tensor
    """Of a layer's input."""
    keys: Tensor
    """The same tokens, among the attention's. They differ only where a layer gathers other ranks' rows."""


class HSTULayer(nn.Module):
    """Two ops with an attention between them. `ops` and `attention` choose the kernels, never the formula."""

    def __init__(
        self,
        config: "HSTUConfig",
        attention: Attention,
        scale: float | None,
        ops: LayerOps,
        recompute: Recompute = "none",
        fp8: bool = False,
    ) -> None:
        """Without a `scale`, the attention is divided by the length of the batch's longest sequence."""
        super().__init__()
        if recompute not in get_args(Recompute):
            raise UsageError(f"recompute is one of {', '.join(get_args(Recompute))}, not {recompute!r}.")
        inner, self.meta = config.heads * config.head_dim, config.variant == "meta"
        eps = 1e-5 if config.variant == "nvidia" else 1e-6
        self.heads, self.dropout = config.heads, config.dropout
        self.attention, self.scale, self.ops, self.recompute = attention, scale, ops, recompute
        self.exchange = Exchange()
        # These only hold the weights. `uvqk` has W1 and b1, and `output` has W2.
        self.input_norm = nn.LayerNorm(config.width, eps)
        self.uvqk = nn.Linear(config.width, 4 * inner)
        self.attention_norm = nn.LayerNorm(inner, eps)
        self.output = nn.Linear(3 * inner if self.meta else inner, config.width, bias=False)
        self.fp8 = Scales(fp8)
        if config.variant == "paper":
            self._start_as_in_the_paper()

    def forward(self, x: Tensor, mask: JaggedMask, scored: Scored | None = None) -> Tensor:
        """[tokens, width] to the same, or to the `scored` rows alone. `PlainOps` spells out the ops in PyTorch."""
        ops, weights, settings = self.ops, self._weights(), self._settings(mask)
        scale = self.scale or 1 / max([1, *mask.lengths])

        def layer(x: Tensor) -> Tensor:
            # U, V, Q, K = SiLU(LN(X)·W1 + b1). In Meta's variant, only U has the SiLU.
            projection = ops.project(x, weights, settings)
            # A = scale · (mask ⊙ SiLU(Q·Kᵀ / √head_dim))·V
            attended = ops.attend(self.attention, projection, mask, scale)
            # Y = X + Dropout(U ⊙ LN(A))·W2. In Meta's variant, Y = X + Dropout([U, A, U ⊙ LN(A)])·W2.
            return ops.output(attended.flatten(1), projection, weights, settings)

        def layer_for_scored(x: Tensor) -> Tensor:
            """All tokens give their V and K, and nothing more."""
            assert scored is not None
            every = ops.project_keys(x, scored.rows, weights, settings)
            for_few = settings._replace(fp8=None)  # So few rows would gain no time from it.
            own = ops.project(every.residual, weights, for_few)
            with every.saving:
                attended = self.attention.of_rows(own.q, every.k, every.v, scored.keys, mask, scale)
            return ops.output(attended.flatten(1), own, weights, for_few)

        chosen = layer if scored is None else layer_for_scored
        return recomputed(chosen, settings, x) if self.recompute == "layer" and torch.is_grad_enabled() else chosen(x)

    def _weights(self) -> LayerWeights:
        first, uvqk, second = self.input_norm, self.uvqk, self.attention_norm
        return LayerWeights(
            first.weight, first.bias, uvqk.weight, uvqk.bias, second.weight, second.bias, self.output.weight
        )

    def _settings(self, mask: JaggedMask) -> LayerSettings:
        dropout = self.dropout if self.training else 0
        selective = self.recompute == "selective" and torch.is_grad_enabled()
        padded, fp8 = isinstance(mask, PaddedMask), self.fp8 if self.fp8.enabled else None
        return LayerSettings(self.heads, self.input_norm.eps, dropout, selective, self.exchange, padded, self.meta, fp8)

    def _start_as_in_the_paper(self) -> None:
        """It has no weights in its norms and no b1. They stay at 1 and 0, so that the same ops serve."""
        nn.init.normal_(self.uvqk.weight, std=_PAPER_DEVIATION)
        nn.init.zeros_(self.uvqk.bias).requires_grad_(False)
        nn.init.xavier_uniform_(self.output.weight)
        for norm in (self.input_norm, self.attention_norm):
            norm.requires_grad_(False)


class RelativeAttention(nn.Module, Attention):
    """The paper's attention, whose scores have a learned bias for the distance in position and in time.

    out_i = scale · Σ_j mask_ij · SiLU(q_i·k_j + by_position[i − j] + by_time[bucket(t_{i+1} − t_j)]) · v_j
    """

    def __init__(self, max_tokens: int, timed: bool) -> None:
        """Each layer has its own, which its heads share."""
        super().__init__()
        # A CPU pays for padding. A GPU pays for the launches of each bucket.
        self.paddings = {"cpu": TIGHT_PADDING, "cuda": Padding(multiple=64, spread=4)}
        self.by_position = nn.Parameter(_PAPER_DEVIATION * torch.randn(max_tokens))
        self.by_time = nn.Parameter(_PAPER_DEVIATION * torch.randn(_LAST_TIME_BUCKET + 1)) if timed else None

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: JaggedMask, scale: float) -> Tensor:
        def attend(q: Tensor, k: Tensor, v: Tensor, sequences: Tensor) -> Tensor:
            size = q.shape[1]
            sees, distances, gaps = mask.kept((RelativeAttention, size), lambda: self._pairs(mask, sequences, size))
            bias = _look_up(self.by_position, distances)
            if self.by_time is not None:
                bias = bias + _look_up(self.by_time, gaps)
            scores = q.transpose(1, 2) @ k.permute(0, 2, 3, 1) + bias  # [sequences, heads, size, size]
            return ((F.silu(scores) * sees).to(v.dtype) @ v.transpose(1, 2)).transpose(1, 2) * scale

        if not len(q):  # DDP waits for a gradient of every weight.
            return q + k + v + sum(weights.sum() for weights in self.parameters())
        return attend_padded(attend, q, k, v, mask, self.paddings[q.device.type])

    def describe(self, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
        bias = "position" if self.by_time is None else "position and time"
        return super().describe(device, dtype) | {"attention_bias": bias}

    def _pairs(self, mask: JaggedMask, sequences: Tensor, size: int) -> tuple[Any, ...]:
        """The mask and both biases' indices, to broadcast to [sequences, heads, size, size]."""
        places = torch.arange(size + 1, device=sequences.device)
        distances = places[:-1, None] - places[:-1]
        # There is no context or target. Padding comes last, so no token sees it.
        sees = distances >= 0 if mask.window is None else (distances >= 0) & (distances <= min(mask.window, size))
        gaps = None
        if self.by_time is not None:
            assert mask.seconds is not None
            # The last time repeats: that of the item to predict is not known.
            tokens = torch.minimum(mask.offsets[sequences, None] + places, mask.offsets[sequences + 1, None] - 1)
            times = mask.seconds[tokens]
            gaps = _time_buckets(times[:, 1:, None] - times[:, None, :-1])[:, None]
        return sees, distances.clamp(0, len(self.by_position) - 1), gaps


def _time_buckets(seconds: Tensor) -> Tensor:
    return (seconds.abs().clamp(min=1).log() / _TIME_BUCKET_WIDTH).long().clamp(max=_LAST_TIME_BUCKET)


def _look_up(weights: Tensor, indices: Tensor) -> Tensor:
    """`weights[indices]`, with its gradient summed within each row first: millions of pairs share a few weights."""
    return weights.expand(*indices.shape[:-1], -1).gather(-1, indices)


class FirstColumns(nn.Module):
    """A table's dim is a multiple of 4, and the paper's 50 is not."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, rows: Tensor) -> Tensor:
        return rows[:, : self.width]


def _lift(dim: int, width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(dim, width), nn.ReLU(), nn.Linear(width, width))


def _check_paper_variant(config: HSTUConfig, schema: SequenceSchema, dims: Mapping[str, int]) -> None:
    if schema.candidates or list(dims) != [ITEM]:
        raise UsageError(
            "The paper's HSTU takes histories of items alone. Remove the data's actions, features and candidates, "
            "or set model.network.variant to nvidia."
        )
    if dims[ITEM] != (wanted := -(-config.width // 4) * 4):
        raise UsageError(f"The paper's HSTU of width {config.width} needs model.tables.item.dim to be {wanted}.")
    if config.time_bias and not schema.timestamps:
        raise UsageError("The data has no timestamps. Remove model.network.time_bias.")


def hstu_flops(
    config: HSTUConfig, context: int, history: np.ndarray, targets: np.ndarray, scored: np.ndarray | None = None
) -> np.ndarray:
    """Each sequence's forward and backward FLOPs by NVIDIA's formula or MLPerf's, less the pairs that a window hides.

    `history` and `targets` are their token counts. If only some of the targets are `scored`, the last layer needs no
    more of the other tokens than their V and K. Only the layers count: not embeddings, lifts and heads.
    """
    inner, width = config.heads * config.head_dim, config.width
    history = history.astype(np.float64)
    tokens, pairs = context + history + targets, _pairs(context, history, targets, config.window)
    per_part, per_pair = 3 * 2 * inner * width, 3.5 * 4 * inner  # W1 has four parts, and W2 one, or in Meta's three.
    per_token = 7 * per_part if config.variant == "meta" else 5 * per_part + 2 * inner + config.heads * width
    whole = last = tokens * per_token + pairs * per_pair
    if scored is not None:
        pairs_each = (pairs - _pairs(context, history, 0 * targets, config.window)) / targets.clip(min=1)
        last = (tokens - scored) * 2 * per_part + scored * (per_token + pairs_each * per_pair)
    return (config.layers - 1) * whole + last


def _pairs(context: int, history: np.ndarray, targets: np.ndarray, window: int | None) -> np.ndarray:
    pairs = (context + history + targets) * (context + history) - history**2 / 2 + targets
    if window is not None:
        beyond = history + targets - window
        pairs -= _pairs_among(beyond) - _pairs_among(beyond - history) + context * beyond.clip(min=0)
    return pairs


def _pairs_among(count: np.ndarray) -> np.ndarray:
    return count.clip(min=0) * (count - 1) / 2
