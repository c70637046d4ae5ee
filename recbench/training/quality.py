"""Quality metrics, computed from every rank's predictions at once so that they are exact."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torchmetrics.functional.classification import binary_auroc

from recbench.data import Holdout

_CUTOFF = 10

PROTOCOL = {"metrics": "from all predictions of all ranks at once, with no binning or sampling"}
RETRIEVAL_PROTOCOL = {
    "ranking": "the held-out item against all items that its user has not seen before, with no sampling",
    "ties": "count against the held-out item",
}


def gather(batches: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Each key's tensors, from all batches of all ranks, joined."""
    by_rank: list[list[dict[str, Tensor]]] = [[] for _ in range(dist.get_world_size())]
    dist.all_gather_object(by_rank, batches)
    everything = [batch for rank_batches in by_rank for batch in rank_batches]
    return {key: torch.cat([batch[key] for batch in everything]) for key in everything[0]}


def click_quality(logits: Tensor, labels: Tensor) -> dict[str, float]:
    """Means over tasks. AUC and normalised entropy need both outcomes, so they skip a task that has one."""
    logits, labels = logits.double(), labels.double()
    losses = F.binary_cross_entropy_with_logits(logits, labels, reduction="none").mean(dim=0)
    rates = labels.mean(dim=0)
    quality = {"loss": losses.mean().item()}
    if tasks := ((rates > 0) & (rates < 1)).nonzero()[:, 0].tolist():
        entropies = torch.special.entr(rates) + torch.special.entr(1 - rates)
        aucs = [binary_auroc(logits[:, task].sigmoid(), labels[:, task].long()).item() for task in tasks]
        quality |= {"auc": sum(aucs) / len(aucs), "ne": (losses / entropies)[tasks].mean().item()}
    return quality


def holdout_ranks(scores: Tensor, holdout: Holdout) -> Tensor:
    """Each held-out item's place, from 1, among the items that its user has not seen. Ties count against it."""
    target = holdout.items[:, None]
    rivals = ~(scores < scores.gather(1, target))  # Not `>=`, so that NaN loses too.
    rivals[holdout.seen[0], holdout.seen[1]] = False
    return rivals.scatter_(1, target, False).sum(dim=1) + 1


def retrieval_quality(ranks: Tensor) -> dict[str, float]:
    hits = (ranks <= _CUTOFF).double()
    return {"hr_at_10": hits.mean().item(), "ndcg_at_10": (hits / torch.log2(ranks + 1)).mean().item()}
