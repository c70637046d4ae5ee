"""HSTU's two tasks: ranking and retrieval."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchrec.modules.mlp import MLP

from recbench.data import SequenceBatch
from recbench.data.schema import ITEM
from recbench.errors import UsageError
from recbench.models.base import Model, Output, SampleWork, Work
from recbench.models.hstu import HSTU
from recbench.models.rows import unit_rows

_NEVER_CHOSEN = -5e4


class RankingModel(Model):
    """Predicts each task's label for each candidate, or without candidates for every item."""

    def __init__(self, encoder: HSTU, head: list[int]) -> None:
        super().__init__()
        if not encoder.schema.tasks:
            raise UsageError("Ranking needs labels, and this data has none. Use HSTURetrieval as the model.")
        self.encoder = encoder
        widths = [encoder.config.width, *head]
        self.head = nn.Sequential(MLP(widths[0], head), nn.Linear(widths[-1], encoder.schema.tasks))

    def forward(self, batch: SequenceBatch, embeddings: Mapping[str, Tensor]) -> Output:
        assert batch.labels is not None
        logits = self.head(unit_rows(self.encoder(batch, embeddings))).float()  # [predictions, tasks]
        labels = (batch.labels[:, None] >> torch.arange(logits.shape[1], device=logits.device) & 1).float()
        loss = F.binary_cross_entropy_with_logits(logits, labels, reduction="sum")
        return Output(loss, labels.numel(), logits, labels)

    def work(self, batch: SequenceBatch) -> Work:
        return self.encoder.work(batch)

    def sample_work(self, batch: SequenceBatch) -> SampleWork:
        return self.encoder.sample_work(batch)


class RetrievalModel(Model):
    """Predicts the next item from each item, by a softmax over negatives drawn from the batch."""

    def __init__(self, encoder: HSTU, item_dim: int, negatives: int, temperature: float) -> None:
        super().__init__()
        if encoder.schema.candidates:
            raise UsageError("Retrieval has no use for candidates. Set data.candidates to null, or use HSTURanking.")
        self.encoder, self.negatives, self.temperature = encoder, negatives, temperature
        width = encoder.config.width
        self.to_item_space = nn.Identity() if width == item_dim else nn.Linear(width, item_dim, bias=False)

    def forward(self, batch: SequenceBatch, embeddings: Mapping[str, Tensor]) -> Output:
        assert batch.ids is not None
        queries, items = self._queries(batch, embeddings), _unit(embeddings[ITEM])
        if not len(items):
            return Output(queries.sum(), 0)
        ids = batch.ids[ITEM].values()
        negatives = sample_distinct(ids, self.negatives)
        with torch.autocast(ids.device.type, enabled=False):  # The temperature magnifies rounding.
            queries = queries / self.temperature
            positive = (queries * items.roll(-1, 0)).sum(dim=1)  # [items]
            negative = queries @ items.index_select(0, negatives).T  # [items, negatives]
            negative = negative.masked_fill_(ids.roll(-1)[:, None] == ids[negatives], _NEVER_CHOSEN)
            losses = torch.logaddexp(positive, negative.logsumexp(dim=1)) - positive

        # A sequence's last item has no next one. An empty sequence points to the last item of another.
        last = (batch.item_counts.cumsum(0) - 1) % len(ids)
        return Output(losses.index_fill(0, last, 0).sum(), int((batch.host_item_counts - 1).clip(min=0).sum()))

    def score(self, batch: SequenceBatch, embeddings: Mapping[str, Tensor], catalog: Tensor) -> Tensor:
        """[sequences, catalog items]: how well each item would follow. An empty sequence scores all alike."""
        queries = F.pad(self._queries(batch, embeddings), (0, 0, 1, 0))
        last = queries[batch.item_counts.cumsum(0) * (batch.item_counts > 0)]
        with torch.autocast(last.device.type, enabled=False):
            return last @ _unit(catalog).T

    def work(self, batch: SequenceBatch) -> Work:
        return self.encoder.work(batch)

    def sample_work(self, batch: SequenceBatch) -> SampleWork:
        return self.encoder.sample_work(batch)

    def _queries(self, batch: SequenceBatch, embeddings: Mapping[str, Tensor]) -> Tensor:
        return _unit(self.to_item_space(self.encoder(batch, embeddings)))


def sample_distinct(ids: Tensor, count: int) -> Tensor:
    """Indices into `ids`, with each distinct id equally likely. Unlike `unique`, it needs no sync."""
    ordered, order = ids.sort(stable=True)
    distinct_so_far = F.pad(ordered[1:] != ordered[:-1], (1, 0)).cumsum(0)
    drawn = torch.randint(2**62, (count,), device=ids.device) % (distinct_so_far[-1] + 1)
    return order[torch.searchsorted(distinct_so_far, drawn)]


def _unit(x: Tensor) -> Tensor:
    return unit_rows(x.float())
