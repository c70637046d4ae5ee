"""Quality metrics, and the choice of weights by them. They are exact, as they take all ranks' predictions at once."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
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
_NEVER_FOUND = 2**31
"""The place of an item that the model does not know."""


def gather(batches: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Each key's tensors, from all batches of all ranks, joined."""
    everything = [batch for rank_batches in gather_objects(batches) for batch in rank_batches]
    return {key: torch.cat([batch[key] for batch in everything]) for key in everything[0]}


def click_quality(
    logits: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    item_means: Tensor | None = None,
    task_names: Sequence[str] = (),
) -> Metrics:
    """Means over tasks, and each named one's. AUC and normalised entropy skip a task that has only one outcome."""
    logits, labels = logits.double(), labels.double()

    def mean(values: Tensor) -> Tensor:
        return values.mean(dim=0) if weights is None else weights.double() @ values / weights.double().sum()

    losses, rates = mean(F.binary_cross_entropy_with_logits(logits, labels, reduction="none")), mean(labels)
    quality = {"loss": losses.mean().item()}
    if tasks := ((rates > 0) & (mean(1 - labels) > 0)).nonzero()[:, 0].tolist():
        entropies = torch.special.entr(rates) + torch.special.entr(1 - rates)
        by_task = {
            "auc": [_auc(logits[:, task].sigmoid(), labels[:, task], weights) for task in tasks],
            "ne": (losses / entropies)[tasks].tolist(),
        }
        if item_means is not None:
            by_task["item_mean_auc"] = [_auc(_from_0_to_1(item_means[:, task]), labels[:, task]) for task in tasks]
        for metric, values in by_task.items():
            quality[metric] = sum(values) / len(values)
            if task_names:
                quality |= {f"{metric}/{task_names[task]}": value for task, value in zip(tasks, values, strict=True)}
    return _unless_nan(quality, logits)


def _auc(scores: Tensor, labels: Tensor, weights: Tensor | None = None) -> float:
    if weights is None:
        return binary_auroc(scores, labels.long()).item()
    # TorchMetrics takes no weights. Each positive beats the negatives below it, and half of those that tie.
    levels = scores.unique(return_inverse=True)[1]
    positive, negative = (levels.bincount(weights * outcome) for outcome in (labels, 1 - labels))
    return (positive @ (negative.cumsum(0) - negative / 2) / positive.sum() / negative.sum()).item()


def _from_0_to_1(scores: Tensor) -> Tensor:
    """In the same order. TorchMetrics would take the sigmoid, under which large ones all tie."""
    return scores.unique(return_inverse=True)[1].double() / len(scores)


def holdout_ranks(scores: Tensor, holdout: Holdout) -> Tensor:
    """Each held-out item's place, from 1, among the items that its user has not seen. Ties count against it."""
    target = holdout.items.clamp(min=0)[:, None]
    rivals = ~(scores < scores.gather(1, target))  # Not `>=`, so that NaN loses too.
    rivals[holdout.seen[0], holdout.seen[1]] = False
    return (rivals.scatter_(1, target, False).sum(dim=1) + 1).where(holdout.items >= 0, _NEVER_FOUND)


def retrieval_quality(ranks: Tensor) -> Metrics:
    hits = (ranks <= _CUTOFF).double()
    quality = {"hr_at_10": hits.mean().item(), "ndcg_at_10": (hits / torch.log2(ranks + 1)).mean().item()}
    return _unless_nan(quality, ranks)


def require_finite(scores: np.ndarray) -> np.ndarray:
    if not np.isfinite(scores).all():
        raise UsageError(
            "The model's scores are NaN or infinite, as after a run that diverged. Use another checkpoint."
        )
    return scores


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
        if isinstance(data, InteractionLog) and data.validates_on_the_test:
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
