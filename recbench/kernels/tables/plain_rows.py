"""Reading, moving and training rows in PyTorch: what runs on a CPU, and the Triton kernels' reference."""

import torch
import torch.nn.functional as F
from torch import Tensor

from recbench.kernels.tables.arguments import (
    ADAM_BETAS,
    PAST_ALL_ROWS,
    Bags,
    FirstValues,
    Groups,
    Rows,
    Staged,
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
        table = torch.searchsorted(offsets.bounds.long(), at, right=True) - 1
        values = initial_rows(first.salts[table], ids[at], columns, first.init_ranges[table, None]) + first.center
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


def gather(source: Rows, rows: Tensor, dtype: torch.dtype) -> Tensor:
    """[ids, dim]. A row of -1 reads as zeros."""
    values = source.weights.index_select(0, rows.clamp(min=0)).to(dtype)
    return values.index_fill_(0, (rows < 0).nonzero()[:, 0], 0)


def pool(source: Rows, rows: Tensor, bags: Bags, dtype: torch.dtype) -> Tensor:
    """[samples, tables × dim]: each bag's sum, which is taken in float32."""
    used, dim = slice(int(bags.offsets[-1])), source.layout.dim
    distinct, lanes = rows[used].unique(return_inverse=True)
    weights = None if bags.weights is None else bags.weights[used]
    sums = _sums(gather(source, distinct, torch.float32), lanes, bags.offsets, weights).to(dtype)
    return sums.view(bags.tables, bags.samples, dim).transpose(0, 1).reshape(bags.samples, bags.tables * dim)


def number_bags(bags: Bags, lanes: int) -> Tensor:
    """For each id, its bag's place among the sums that `pool` gives. That of padding means nothing."""
    places = torch.arange(bags.samples * bags.tables, dtype=torch.int32).view(bags.samples, bags.tables).T.flatten()
    return F.pad(places.repeat_interleave(bags.offsets.diff()), (0, lanes - int(bags.offsets[-1])))


def group(rows: Tensor, bag_of: Tensor | None = None, weights: Tensor | None = None) -> Groups:
    """`rows` has each id's."""
    term_rows, places = rows.sort(stable=True)
    opens = (term_rows.diff(prepend=rows.new_full((1,), -1)) > 0).nonzero()[:, 0]
    spare = len(rows) - len(opens)
    return Groups(
        F.pad(term_rows[opens], (0, spare), value=PAST_ALL_ROWS),
        rows.new_full((1,), len(opens)),
        F.pad(opens.int(), (0, spare + 1), value=len(rows)),
        term_rows,
        places,
        places.int() if bag_of is None else bag_of[places],
        None if weights is None else weights[places],
    )


def update(target: Rows, groups: Groups, gradient: Tensor, rule: UpdateRule, staged: Staged | None = None) -> None:
    """One step on each row, with the sum of its terms. `gradient` is that of the result of `gather` or `pool`."""
    rows = groups.rows[: int(groups.size)]
    starts, first = groups.starts[: len(rows) + 1], int(groups.starts[0])
    factors = None if groups.factors is None else groups.factors[first:]
    sums = _sums(gradient.float().reshape(-1, target.layout.dim), groups.sources[first:], starts - first, factors)
    weights = staged.source.weights[staged.slots[groups.places[starts[:-1]]]] if staged else target.weights[rows]
    weights, target.state[rows] = stepped(weights.float(), target.state[rows], sums, rule)
    target.weights[rows] = weights.to(target.layout.dtype)


def stepped(weights: Tensor, state: Tensor, gradient: Tensor, rule: UpdateRule) -> tuple[Tensor, Tensor]:
    """The weights and the state after one step."""
    lr, mean_bias, square_bias = rule.rates
    if rule.name == "sgd":
        return weights - lr * gradient, state
    if rule.name in ("adagrad", "rowwise_adagrad"):
        squares = gradient.square()
        state = state + (squares if rule.name == "adagrad" else squares.mean(dim=1, keepdim=True))
        return weights - lr / (state.sqrt() + rule.eps) * gradient, state
    mean, square = state.tensor_split(2, dim=1)
    mean = ADAM_BETAS[0] * mean + (1 - ADAM_BETAS[0]) * gradient
    square = ADAM_BETAS[1] * square + (1 - ADAM_BETAS[1]) * gradient.square()
    change = mean / mean_bias / ((square / square_bias).sqrt() + rule.eps)
    return weights - lr * change, torch.cat([mean, square], dim=1)


def _sums(vectors: Tensor, chosen: Tensor, offsets: Tensor, factors: Tensor | None) -> Tensor:
    offsets = offsets.to(chosen.dtype)
    return F.embedding_bag(chosen, vectors, offsets, mode="sum", per_sample_weights=factors, include_last_offset=True)
