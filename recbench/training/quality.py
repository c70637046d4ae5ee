"""Quality metrics, and the choice of weights by them. They are exact, as they take all ranks' predictions at once."""

import math
import warnings
from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from lightning.pytorch import Trainer
from torch import Tensor
from torchmetrics.functional.classification import binary_auroc

from recbench.columns import COLUMNS, column
from recbench.data import Holdout, InteractionLog, RecData
from recbench.errors import UsageError, suggest
from recbench.parallel.mesh import gather_objects
from recbench.training.checks import limited

Metrics = dict[str, float]

PROTOCOL = {"metrics": "from all predictions of all ranks at once, with no binning or sampling"}
RETRIEVAL_PROTOCOL = {
    "ranking": "the held-out item against all items that its user has not seen before, with no sampling",
    "ties": "count against the held-out item",
}

_CUTOFF = 10


def gather(batches: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Each key's tensors, from all batches of all ranks, joined."""
    everything = [batch for rank_batches in gather_objects(batches) for batch in rank_batches]
    return {key: torch.cat([batch[key] for batch in everything]) for key in everything[0]}


def click_quality(logits: Tensor, labels: Tensor) -> Metrics:
    """Means over tasks. AUC and normalised entropy need both outcomes, so they skip a task that has one."""
    logits, labels = logits.double(), labels.double()
    losses = F.binary_cross_entropy_with_logits(logits, labels, reduction="none").mean(dim=0)
    rates = labels.mean(dim=0)
    quality = {"loss": losses.mean().item()}
    if tasks := ((rates > 0) & (rates < 1)).nonzero()[:, 0].tolist():
        entropies = torch.special.entr(rates) + torch.special.entr(1 - rates)
        aucs = [binary_auroc(logits[:, task].sigmoid(), labels[:, task].long()).item() for task in tasks]
        quality |= {"auc": sum(aucs) / len(aucs), "ne": (losses / entropies)[tasks].mean().item()}
    return _unless_nan(quality, logits)


def holdout_ranks(scores: Tensor, holdout: Holdout) -> Tensor:
    """Each held-out item's place, from 1, among the items that its user has not seen. Ties count against it."""
    target = holdout.items[:, None]
    rivals = ~(scores < scores.gather(1, target))  # Not `>=`, so that NaN loses too.
    rivals[holdout.seen[0], holdout.seen[1]] = False
    return rivals.scatter_(1, target, False).sum(dim=1) + 1


def retrieval_quality(ranks: Tensor) -> Metrics:
    hits = (ranks <= _CUTOFF).double()
    quality = {"hr_at_10": hits.mean().item(), "ndcg_at_10": (hits / torch.log2(ranks + 1)).mean().item()}
    return _unless_nan(quality, ranks)


def _unless_nan(quality: Metrics, predictions: Tensor) -> Metrics:
    """The names stay, as a ModelCheckpoint or an EarlyStopping fails without the one that it monitors."""
    if predictions.isfinite().all():
        return quality
    warnings.warn("The model's predictions are NaN or infinite, so it has no quality figures.", stacklevel=1)
    return dict.fromkeys(quality, math.nan)


class Selection:
    """Chooses the weights on the validation split, and reports them on the test split.

    It tests whenever validation improves. That spares a copy of the tables, and the test has no say in the choice.
    """

    def __init__(self, metric: str, better: Literal["less", "more"] | None = None) -> None:
        if not metric.startswith("val/"):
            raise UsageError(f"model.select_by must be a validation metric, such as val/ndcg_at_10, not {metric!r}.")
        self.metric = metric
        self.chosen: Metrics = {}
        """The metrics of the best weights so far."""
        self._test_batches = 0
        if (more_is_better := better == "more" if better else column(metric).more_is_better) is None:
            known = [name for name in COLUMNS if name.startswith("val/") and "best_" not in name]
            raise UsageError(
                f"model.select_by: the name {metric!r} does not tell which way is better. "
                f"Set model.select_better to more or less, or take one of recbench's own. {suggest(metric, known)}"
            )
        self._sign = 1 if more_is_better else -1
        self._best = metric.replace("val/", "val/best_", 1)

    def check(self, trainer: Trainer, data: RecData) -> None:
        self._test_batches = limited(data.batch_count("test"), trainer.limit_test_batches)
        if not (trainer.limit_val_batches and data.batch_count("val") and self._test_batches):
            raise UsageError("model.select_by needs validation and test data. Add them, or set it to null.")
        if isinstance(data, InteractionLog) and data.held_out["val"] == data.held_out["test"]:
            raise UsageError(
                f"Under {data.holdout}, model.select_by would choose the weights on the test items themselves. "
                "Set data.holdout to leave_two_out."
            )

    def consider(self, results: Metrics, step: int, test: Callable[[int], Metrics]) -> Metrics:
        """Takes a validation's results, which are the same on every rank. `test` takes its number of batches."""
        if self.metric not in results:
            raise UsageError(f"model.select_by: validation gave no {self.metric}. {suggest(self.metric, results)}")
        value = results[self.metric]
        if self._sign * value > self._sign * self.chosen.get(self._best, -self._sign * math.inf):
            self.chosen = test(self._test_batches) | {self._best: value, "val/best_step": step}
        return self.chosen

    def warn_if_none_chosen(self) -> None:
        if not self.chosen:
            warnings.warn(
                f"model.select_by chose no weights, so there are no test metrics: training ended before a validation "
                f"gave a number for {self.metric}. Train for longer, or validate more often.",
                stacklevel=1,
            )

    def protocol(self) -> dict[str, str]:
        best = f"{'highest' if self._sign > 0 else 'lowest'} {self.metric}"
        return {"selection": f"test metrics are those of the weights with the {best}, after val/best_step"}
