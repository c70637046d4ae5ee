"""Reading, moving and training rows in PyTorch: what runs on a CPU, and the Triton kernels' reference."""

import torch
import torch.nn.functional as F
from torch import Tensor

from recbench.kernels.tables.arguments import (
    ADAM_BETAS,
    Bags,
    FirstValues,
    Gradient,
    Rows,
    Status,
    TableOffsets,
    UpdateRule,
)
from recbench.kernels.tables.hashing import initial_rows

_VALUES_WRITTEN_AT_ONCE = 2**22


def initialize(
    target: Rows, rows: Tensor, status: Tensor, ids: Tensor, offsets: TableOffsets, first: FirstValues
) -> None:
    """Rows whose status says that they are new get their ids' first values, and no optimizer history."""
    new = ((status >= Status.RENEWED) & (rows >= 0)).nonzero()[:, 0]
    columns = range(first.first_column, first.first_column + target.layout.dim)
    for at in new.split(max(1, _VALUES_WRITTEN_AT_ONCE // target.layout.dim)):
        salt = first.salts[torch.searchsorted(offsets.bounds.long(), at, right=True) - 1]
        values = initial_rows(salt, ids[at], columns, first.init_range) + first.center
        target.weights[rows[at]] = values.to(target.layout.dtype)
        target.state[rows[at]] = 0


def exchange(near: Rows, slots: Tensor, far: Rows, save: Tensor | None = None, load: Tensor | None = None) -> None:
    """Writes each slot to the far row `save`, then fills it from the far row `load`. -1 skips either."""
    words = near.layout.words
    if save is not None:
        at = (save >= 0) & (slots >= 0)
        far.records[save[at], :words] = near.records[slots[at]]
    if load is not None:
        at = (load >= 0) & (slots >= 0)
        near.records[slots[at]] = far.records[load[at], :words]


def gather(source: Rows, rows: Tensor, inverse: Tensor) -> Tensor:
    """[ids, dim], in float32. A row of -1 reads as zeros."""
    values, lane = _live_weights(source, rows)
    return values.index_select(0, lane[inverse])


def pool(source: Rows, rows: Tensor, inverse: Tensor, bags: Bags) -> tuple[Tensor, Tensor]:
    """[samples × tables, dim]: each bag's sum. With it, the bag of each id."""
    values, lane = _live_weights(source, rows)
    offsets, dim = bags.offsets.int(), source.layout.dim
    sums = F.embedding_bag(
        lane[inverse], values, offsets, mode="sum", per_sample_weights=bags.weights, include_last_offset=True
    )
    places = torch.arange(len(sums), dtype=torch.int32, device=sums.device).view(bags.samples, bags.tables).T.flatten()
    by_sample = sums.view(bags.tables, bags.samples, dim).transpose(0, 1).reshape(-1, dim)
    return by_sample, places.repeat_interleave(offsets.diff(), output_size=len(inverse))


def update(target: Rows, rows: Tensor, gradient: Gradient, rule: UpdateRule, staged: Rows | None = None) -> None:
    """One step on each row, with the sum of its id's gradients. `staged` holds its weights by lane, if nearer."""
    parts = gradient.values if gradient.bag_of is None else gradient.values.index_select(0, gradient.bag_of)
    if gradient.weights is not None:
        parts = parts * gradient.weights[:, None]
    live, lane = _number_live(rows)
    sums = parts.new_zeros(len(live) + 1, target.layout.dim).index_add_(0, lane[gradient.distinct.inverse], parts)
    rows = rows[live]
    weights = staged.weights[live] if staged else target.weights[rows]
    weights, target.state[rows] = stepped(weights.float(), target.state[rows], sums[1:], rule)
    target.weights[rows] = weights.to(target.layout.dtype)


def stepped(weights: Tensor, state: Tensor, gradient: Tensor, rule: UpdateRule) -> tuple[Tensor, Tensor]:
    """The weights and the state after one step."""
    if rule.name == "sgd":
        return weights - rule.lr * gradient, state
    if rule.name in ("adagrad", "rowwise_adagrad"):
        squares = gradient.square()
        state = state + (squares if rule.name == "adagrad" else squares.mean(dim=1, keepdim=True))
        return weights - rule.lr / (state.sqrt() + rule.eps) * gradient, state
    (mean, square), (mean_bias, square_bias) = state.tensor_split(2, dim=1), rule.bias_corrections
    mean = ADAM_BETAS[0] * mean + (1 - ADAM_BETAS[0]) * gradient
    square = ADAM_BETAS[1] * square + (1 - ADAM_BETAS[1]) * gradient.square()
    change = mean / mean_bias / ((square / square_bias).sqrt() + rule.eps)
    return weights - rule.lr * change, torch.cat([mean, square], dim=1)


def _number_live(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The lanes that have a row, and each lane's place among them, from 1. The others get 0."""
    live = rows >= 0
    return live.nonzero()[:, 0], live.cumsum(0, dtype=torch.int32) * live


def _live_weights(source: Rows, rows: Tensor) -> tuple[Tensor, Tensor]:
    live, lane = _number_live(rows)
    return F.pad(source.weights.index_select(0, rows[live]).float(), (0, 0, 1, 0)), lane
