"""HSTU's two tasks: ranking, and retrieval with the negatives of its softmax."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchrec import KeyedJaggedTensor
from torchrec.modules.mlp import MLP

from recbench.data import SequenceBatch, keyed_ids
from recbench.data.batch import by_feature
from recbench.data.schema import ITEM
from recbench.errors import UsageError
from recbench.models.base import Model, Output, Padded, SampleWork, Work
from recbench.models.hstu import FEWEST_ROWS, HSTU, Encoder, with_zeros
from recbench.models.hstu_tokens import PaddedSequences, Sequences, distinct_rows

LARGEST_POOL = 4096
_NEVER_CHOSEN = -5e4
"""The logit of a negative that is the next item itself."""
_LEAST_NORM = 1e-6


class _Task(Model):
    """Only the encoder's work counts."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder

    def work(self, batch: SequenceBatch) -> Work:
        return self.encoder.work(batch)

    def sample_work(self, batch: SequenceBatch) -> SampleWork:
        return self.encoder.sample_work(batch)


class Ranker(_Task):
    """Predicts each task's label for each candidate, or without candidates for every item."""

    def __init__(self, encoder: Encoder, loss_weight: float = 1) -> None:
        super().__init__(encoder)
        if not encoder.schema.tasks:
            raise UsageError(
                "Ranking needs labels, and this data has none. Name a log's in data.columns.label, "
                "or use HSTURetrieval as the model."
            )
        self.loss_weight = loss_weight

    @abstractmethod
    def logits(self, batch: Sequences, embeddings: Mapping[str, Tensor]) -> Tensor:
        """[predictions, tasks]"""

    def forward(self, batch: Sequences, embeddings: Mapping[str, Tensor]) -> Output:
        assert batch.labels is not None
        logits = self.logits(batch, embeddings).float()
        labels = (batch.labels[:, None] >> torch.arange(logits.shape[1], device=logits.device) & 1).float()
        counts = batch.candidate_counts if self.encoder.schema.candidates else batch.item_counts
        is_real = _real_rows(batch, counts, len(labels))
        weights = None if is_real is None else is_real[:, None].float()
        loss = F.binary_cross_entropy_with_logits(logits, labels, weights, reduction="sum") * self.loss_weight
        return Output(loss, labels.numel() if is_real is None else counts.sum() * labels.shape[1], logits, labels)

    def pad(self, batch: SequenceBatch, room: Callable[[int], int]) -> Padded:
        assert batch.labels is not None
        padded, rows = self.encoder.pad(batch, room)
        size = rows[ITEM]
        if self.encoder.schema.candidates:  # Coarsely, as each pair of sizes has its own graph.
            size = min(size, 1 << (max(len(batch.labels), FEWEST_ROWS) - 1).bit_length())
        return Padded(replace(padded, labels=with_zeros(batch.labels, size)), rows)


class RankingModel(Ranker):
    def __init__(self, encoder: HSTU, head: list[int]) -> None:
        super().__init__(encoder)
        widths = [encoder.config.width, *head]
        self.head = nn.Sequential(MLP(widths[0], head), nn.Linear(widths[-1], encoder.schema.tasks))

    def logits(self, batch: Sequences, embeddings: Mapping[str, Tensor]) -> Tensor:
        return self.head(unit_rows(self.encoder(batch, embeddings)))


class RetrievalModel(_Task):
    """Predicts the next item from each item, by a softmax over sampled negatives.

    If the batch has a pool of items (see `with_pool`), each position draws its own from that. Otherwise all share
    some of the batch's distinct items.
    """

    def __init__(self, encoder: HSTU, item_dim: int, negatives: int, temperature: float) -> None:
        super().__init__(encoder)
        if encoder.schema.candidates:
            raise UsageError(
                "Retrieval has no use for candidates. Set data.candidates to null, or a log's data.columns.label, "
                "or use HSTURanking."
            )
        self.negatives, self.temperature = negatives, temperature
        width = encoder.config.width
        self.item_dim = width if encoder.config.variant == "paper" else item_dim
        self.to_item_space = nn.Identity() if width == self.item_dim else nn.Linear(width, item_dim, bias=False)

    def forward(self, batch: Sequences, embeddings: Mapping[str, Tensor]) -> Output:
        (ids, pool_size), rows = _item_ids(batch), embeddings[ITEM]
        size = len(ids) - pool_size
        queries = self._queries(batch, {**embeddings, ITEM: rows[:size]} if pool_size else embeddings)
        return self._loss(batch, queries, self._items(rows), ids) if len(queries) else Output(queries.sum(), 0)

    def pad(self, batch: SequenceBatch, room: Callable[[int], int]) -> Padded:
        (padded, rows), (ids, pool_size) = self.encoder.pad(batch, room), _item_ids(batch)
        rows[ITEM] += pool_size
        return Padded(replace(padded, item_ids=with_zeros(ids, rows[ITEM]), pool=pool_size), rows)

    def score(self, batch: SequenceBatch, embeddings: Mapping[str, Tensor], catalog: Tensor) -> Tensor:
        """[sequences, catalog items]: how well each item would follow. An empty sequence scores all alike."""
        queries = F.pad(self._queries(batch, embeddings), (0, 0, 1, 0))
        last = queries[batch.item_counts.cumsum(0) * (batch.item_counts > 0)]
        with torch.autocast(last.device.type, enabled=False):
            return last @ self._items(catalog).T

    def _loss(self, batch: Sequences, queries: Tensor, items: Tensor, ids: Tensor) -> Output:
        size, is_real = len(queries), _real_rows(batch, batch.item_counts, len(queries))
        with torch.autocast(ids.device.type, enabled=False):  # The temperature magnifies rounding.
            queries = queries / self.temperature
            if len(ids) > size:
                (items, pool), (ids, pool_ids) = (_without_pool(batch, x, size) for x in (items, ids))
                drawn = torch.randint(len(pool), (size, self.negatives), device=ids.device)
                negative, negative_ids = (queries @ pool.T).gather(1, drawn), pool_ids[drawn]
            else:
                # As repeats of the first item, the padding is never drawn.
                drawn = sample_distinct(ids if is_real is None else ids.where(is_real, ids[0]), self.negatives)
                negative, negative_ids = queries @ items.index_select(0, drawn).T, ids[drawn]
            positive = (queries * items.roll(-1, 0)).sum(dim=1)  # [items]
            negative = negative.masked_fill_(ids.roll(-1)[:, None] == negative_ids, _NEVER_CHOSEN)  # [items, negatives]
            losses = torch.logaddexp(positive, negative.logsumexp(dim=1)) - positive

        # A sequence's last item has no next one. An empty sequence points to the last item of another, or to padding.
        losses = losses.index_fill(0, (batch.item_counts.cumsum(0) - 1) % size, 0)
        loss = (losses if is_real is None else losses * is_real).sum()
        if isinstance(batch, SequenceBatch):
            return Output(loss, int((batch.host_item_counts - 1).clip(min=0).sum()))
        return Output(loss, (batch.item_counts - 1).clip(min=0).sum())

    def _queries(self, batch: Sequences, embeddings: Mapping[str, Tensor]) -> Tensor:
        return _unit(self.to_item_space(self.encoder(batch, embeddings)))

    def _items(self, rows: Tensor) -> Tensor:
        return _unit(rows[:, : self.item_dim])


def _real_rows(batch: Sequences, counts: Tensor, size: int) -> Tensor | None:
    """[size]: which are not padding, if the batch has any."""
    return torch.arange(size, device=counts.device) < counts.sum() if isinstance(batch, PaddedSequences) else None


def _item_ids(batch: Sequences) -> tuple[Tensor, int]:
    """With how many of them are the pool."""
    if isinstance(batch, PaddedSequences):
        assert batch.item_ids is not None
        return batch.item_ids, batch.pool
    assert batch.ids is not None
    at, starts = batch.ids.keys().index(ITEM), batch.ids.offset_per_key()
    ids = batch.ids.values()[starts[at] : starts[at + 1]]  # Indexing by name would launch kernels for its offsets.
    return ids, len(ids) - int(batch.host_item_counts.sum())


def _without_pool(batch: Sequences, x: Tensor, size: int) -> tuple[Tensor, ...]:
    """The first `size` rows, and the pool's. The pool follows the real items, so it may double as their padding."""
    if isinstance(batch, SequenceBatch):
        return x.split([size, len(x) - size])
    return x[:size], distinct_rows(x, batch.item_counts.sum() + torch.arange(batch.pool, device=x.device))


def sample_distinct(ids: Tensor, count: int) -> Tensor:
    """Indices into `ids`, with each distinct id equally likely. Unlike `unique`, it needs no sync."""
    ordered, order = ids.sort(stable=True)
    distinct_so_far = F.pad(ordered[1:] != ordered[:-1], (1, 0)).cumsum(0)
    drawn = torch.randint(2**62, (count,), device=ids.device) % (distinct_so_far[-1] + 1)
    return order[torch.searchsorted(distinct_so_far, drawn)]


def with_pool(batch: SequenceBatch, item_count: int, rng: np.random.Generator) -> SequenceBatch:
    """Appends the catalogue to the batch's item ids, or a uniform sample of a large one.

    The tables take it for one more sequence, so it is pipelined and trained with the rest. The encoder never sees it.
    """
    assert batch.ids is not None
    pool = np.arange(item_count) if item_count <= LARGEST_POOL else rng.integers(item_count, size=LARGEST_POOL)
    blanks = None if batch.blanks is None else _with_items(batch.blanks, np.zeros_like(pool))
    return replace(batch, ids=_with_items(batch.ids, pool), blanks=blanks)


def _with_items(keyed: KeyedJaggedTensor, items: np.ndarray) -> KeyedJaggedTensor:
    features = {}
    for name, (lengths, ids) in by_feature(keyed).items():
        added = items if name == ITEM else items[:0]
        features[name] = np.append(lengths, len(added)), np.append(ids, added)
    return keyed_ids(features)


def unit_rows(x: Tensor) -> Tensor:
    """`F.normalize`, through the one fused kernel that torch has for it, and in x's own dtype."""
    width = x.shape[1]
    with torch.autocast(x.device.type, enabled=False):
        return F.rms_norm(x, (width,), x.new_full((width,), width**-0.5), eps=_LEAST_NORM**2 / width)


def _unit(x: Tensor) -> Tensor:
    return unit_rows(x.float())
