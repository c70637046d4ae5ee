"""What a reported HR@10 or AUC rests on: no leak, a choice on validation alone, and all ranks' predictions."""

import json
import math

import pytest
import tiny
import torch
from helpers import fit, make_trainer, spool_of, spooling_callback
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from recbench.embeddings import TableOptimizer
from recbench.errors import UsageError
from recbench.tracking.runs import copy_run
from recbench.training import DenseOptimizer, ShardedStrategy

QUICK = {"optimizer": DenseOptimizer(lr=0.02), "table_optimizer": TableOptimizer("sgd", 0.05)}


class Outputs(Callback):
    """All that the encoder puts out, in training and in evaluation."""

    def __init__(self):
        self.seen = []

    def on_fit_start(self, trainer, module):
        module.recommender.model.encoder.register_forward_hook(lambda *call: self.seen.append(call[2].tolist()))


class Validations(Callback):
    def __init__(self):
        self.metrics = {}

    def on_validation_end(self, trainer, module):
        self.metrics[trainer.global_step] = {name: value.item() for name, value in trainer.callback_metrics.items()}
        trainer.save_checkpoint(f"step={trainer.global_step}")


def with_others(histories, places):
    return [
        [(item + 13) % 60 if place - len(items) in places else item for place, item in enumerate(items)]
        for items in histories
    ]


def outputs(data):
    watcher = Outputs()
    return fit(tiny.paper_module(**QUICK), data, callbacks=[watcher], max_epochs=2)[1], watcher.seen


def test_the_held_out_items_and_their_times_cannot_reach_the_model(tmp_path):
    """With other items held out, at other times, every loss and every query is the same, to the bit."""
    histories = tiny.histories()
    original = outputs(tiny.log(tmp_path / "a.csv", histories))
    changed = tiny.log(tmp_path / "b.csv", with_others(histories, {-2, -1}), last_delay=10**6)
    assert outputs(changed) == original

    # The check can fail: the item before them does reach the model.
    assert outputs(tiny.log(tmp_path / "c.csv", with_others(histories, {-3}))) != original


def test_the_test_item_has_no_say_in_its_own_query_or_in_the_choice(tmp_path):
    def run(name, histories):
        watcher, module = Outputs(), tiny.paper_module(select_by="val/ndcg_at_10", **QUICK)
        trainer, _ = fit(module, tiny.log(tmp_path / name, histories), callbacks=[watcher], max_epochs=3)
        metrics = {name: value.item() for name, value in trainer.callback_metrics.items()}
        return metrics.pop("test/ndcg_at_10"), {k: v for k, v in metrics.items() if "val" in k}, watcher.seen

    histories = tiny.histories()
    (score, *rest), (other_score, *other_rest) = run("a.csv", histories), run("b.csv", with_others(histories, {-1}))
    assert rest == other_rest
    assert score != other_score


@pytest.mark.parametrize("pipeline", ["base", "sparse_dist"])
def test_the_test_metrics_are_those_of_the_best_validation(pipeline, tmp_path, device):
    class Spoil(Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 3:
                with torch.no_grad():
                    module.recommender.model.encoder.encoding.positions.add_(100 * torch.arange(10.0, device=device))

    def train(callbacks, **settings):
        module = tiny.paper_module(select_by="val/ndcg_at_10", pipeline=pipeline, **QUICK)
        return fit(module, data, device, [Spoil(), *callbacks], max_epochs=4, **settings)

    data, validations, perf = tiny.log(tmp_path / "log.csv", tiny.histories()), Validations(), spooling_callback()
    _, losses = train([validations, perf])
    best = max(validations.metrics, key=lambda step: validations.metrics[step]["val/ndcg_at_10"])
    reported = spool_of(perf).read_metrics()[-1]["metrics"]
    assert reported["val/best_step"] == best < 24
    assert reported["val/best_ndcg_at_10"] == validations.metrics[best]["val/ndcg_at_10"]

    tester = make_trainer(device, strategy=ShardedStrategy())
    (tested,) = tester.test(tiny.paper_module(**QUICK), data, f"step={best}", verbose=False)
    assert tested == {name: reported[name] for name in ("test/hr_at_10", "test/ndcg_at_10")}
    assert train([], ckpt_path="step=18")[0].callback_metrics["val/best_step"] == best
    assert fit(tiny.paper_module(**QUICK), data, device, max_epochs=3)[1] == pytest.approx(losses[:18], rel=1e-3)

    protocol = json.loads((spool_of(perf).artifacts / "protocol.json").read_text())
    assert "all items" in protocol["ranking"]
    assert "val/ndcg_at_10" in protocol["selection"]


@pytest.mark.parametrize(
    ("metric", "eval_batches", "message"),
    [("test/auc", 2, "a validation metric"), ("val/acu", 2, "'val/auc'"), ("val/auc", 0, "needs validation and test")],
)
def test_a_selection_that_cannot_be_made_is_refused(metric, eval_batches, message):
    with pytest.raises(UsageError, match=message):
        fit(tiny.module("dlrm", select_by=metric), tiny.data("dlrm", eval_batches=eval_batches))


@pytest.mark.parametrize(
    ("name", "better", "best_step"),
    [
        *((name, None, 1) for name in ("loss", "ne", "rmse")),
        *((name, None, 2) for name in ("auc", "hr_at_10", "ndcg_at_10", "mrr")),
        ("my_own", "less", 1),
        ("my_own", "more", 2),
    ],
)
def test_the_best_is_the_least_or_the_most_as_the_name_or_the_user_says(name, better, best_step):
    selection = tiny.module("dlrm", select_by=f"val/{name}", select_better=better).selection
    for step, value in enumerate([0.5, 0.1, 0.9, 0.5, math.nan]):
        chosen = selection.consider({f"val/{name}": value}, step, lambda _: {})
    assert chosen["val/best_step"] == best_step


@pytest.mark.parametrize("settings", [{"select_by": "val/my_own"}, {"select_better": "less"}])
def test_a_direction_is_not_guessed_and_not_ignored(settings):
    with pytest.raises(UsageError, match=r"model\.select_better"):
        tiny.module("dlrm", **settings)


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_a_nan_model_is_marked_at_its_step_and_has_no_quality(kind, tmp_path):
    class Poison(Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            for weight in module.recommender.model.parameters() if index == 2 else ():
                weight.data.fill_(math.nan)

    perf, keeper = spooling_callback(), ModelCheckpoint(monitor="val/hr_at_10" if kind == "retrieval" else "val/auc")
    with pytest.warns(UserWarning, match="no quality figures"):
        fit(tiny.module(kind), tiny.data(kind, batches=3), "cpu", [Poison(), perf, keeper], enable_checkpointing=True)
    run = copy_run(spool_of(perf), tmp_path / "copy")
    assert run.diverged_at == 2
    assert [name for name in run.metrics if name.startswith("val/")] == []


def test_the_weights_cannot_be_chosen_on_the_test_items(tmp_path):
    data = tiny.log(tmp_path / "log.csv", tiny.histories(), holdout="leave_last_out")
    with pytest.raises(UsageError, match="leave_two_out"):
        fit(tiny.paper_module(select_by="val/ndcg_at_10"), data)


def test_a_run_that_ends_before_its_first_validation_says_that_it_chose_nothing():
    with pytest.warns(UserWarning, match="chose no weights"):
        fit(tiny.module("dlrm", select_by="val/auc"), tiny.data("dlrm"), max_steps=1)


def test_a_selection_tests_on_as_many_batches_as_the_trainer_would():
    module, data = tiny.module("dlrm", select_by="val/loss"), tiny.data("dlrm")
    trainer, _ = fit(module, data, limit_train_batches=1, limit_test_batches=1)
    assert trainer.callback_metrics["test/loss"].item() == trainer.test(module, data, verbose=False)[0]["test/loss"]
