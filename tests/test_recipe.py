"""Lightning's usual recipe: optimizers, schedules and clipping, and subclasses that override hooks."""

import warnings
from functools import cache
from pathlib import Path

import pandas as pd
import pytest
import tiny
import torch
import yaml
from helpers import assert_same_losses, fit, spooled_rows, spooling_callback
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, StochasticWeightAveraging, WeightAveraging
from test_experiment_files import dry_run
from torch.optim import lr_scheduler

from recbench.embeddings import Table, TableOptimizer
from recbench.errors import UsageError
from recbench.training import DLRM, DenseOptimizer, Schedule
from recbench.training.cli import RecCLI
from recbench.training.optimizers import state_per_weight

pytestmark = pytest.mark.filterwarnings("ignore:You're resuming", "ignore:Using ModelCheckpoint with manual")

SGD = {"optimizer": DenseOptimizer("sgd", 0.1), "table_optimizer": TableOptimizer("sgd", 0.5)}


def module_with(base=DLRM, settings=None, **methods):
    """It has a table of FBGEMM's, a stored one and a replicated one."""
    tables = {"plain": Table(16), "plain_1": Table(16, 512, True), "weighted": Table(16, sharding="data_parallel")}
    kind = type("Mine", (base,) if isinstance(base, type) else base, methods)
    return kind(tables=tables, network=tiny.DLRMConfig([16], [16], "dot"), **SGD | (settings or {}))


def scheduled(build, settings=None, methods=None, **config):
    def configure_optimizers(self):
        optimizer = DLRM.configure_optimizers(self)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": build(optimizer), **config}}

    return module_with(settings=settings, configure_optimizers=configure_optimizers, **methods or {})


def halving(optimizer):
    return lr_scheduler.ExponentialLR(optimizer, 0.5)


def never_improving(optimizer):
    return lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.99)


def run(module, device="cpu", callbacks=(), **settings):
    """Epochs of two batches. Returns the factors of the dense rate and of the tables', and the losses."""
    perf, data = spooling_callback(), tiny.data("dlrm", batches=2, eval_batches=1)
    _, losses = fit(module, data, device, [perf, *callbacks], **{"max_epochs": 3} | settings)
    rows = spooled_rows(perf).reindex(columns=["dense_lr", "table_lr"])
    return (rows.dense_lr / 0.1).round(6).tolist(), (rows.table_lr / 0.5).round(6).tolist(), losses


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        (Schedule(warmup_steps=4), [0.25, 0.5, 0.75, 1, 1, 1]),
        (Schedule(2, "linear"), [0.5, 1, 1, 0.75, 0.5, 0.25]),
        (Schedule(0, "quadratic", decay_start=1, decay_steps=2), [1, 1, 0.25, 0, 0, 0]),
        (Schedule(0, "cosine", decay_steps=3, final_factor=0.2), [1, 0.8, 0.4, 0.2, 0.2, 0.2]),
        (Schedule(1, "inverse_sqrt"), [1, 1, 2**-0.5, 3**-0.5, 0.5, 5**-0.5]),
    ],
)
def test_a_schedules_factors(schedule, factors):
    assert [schedule.factor(step, 6) for step in range(6)] == pytest.approx(factors)


@given(st.integers(0, 9), st.sampled_from(["linear", "quadratic", "cosine", "inverse_sqrt"]), st.integers(1, 20))
def test_a_schedule_rises_to_the_whole_rate_and_then_only_falls(warmup, decay, total):
    factors = [Schedule(warmup, decay, final_factor=0.1).factor(step, total) for step in range(30)]
    assert factors[: warmup + 1] == sorted(factors[: warmup + 1])
    assert factors[warmup:] == sorted(factors[warmup:], reverse=True)
    assert factors[warmup] == 1
    assert min(factors[warmup:]) >= 0.1


def test_every_kind_of_table_trains_at_the_scheduled_rate(device):
    quarter = {"optimizer": DenseOptimizer("sgd", 0.025), "table_optimizer": TableOptimizer("sgd", 0.125)}
    expected = run(module_with(settings=quarter), device)[2]
    module = scheduled(lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda _: 0.25))
    assert run(module, device)[2] == pytest.approx(expected, rel=1e-6 if device == "cpu" else 1e-4)
    assert set(module.recommender.tables.holders.values()) == {"fbgemm", "store", "replica"}


def test_at_a_rate_of_zero_nothing_learns_unless_the_tables_have_their_own_schedule(device):
    def losses(**settings):
        module = scheduled(lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda _: 0.0), settings)
        return fit(module, tiny.data("dlrm", batches=3, pool=1, eval_batches=0), device)[1]

    assert len(set(losses())) == 1
    assert len(set(losses(table_schedule=Schedule()))) == 3


RECIPES = {
    "schedule": (lambda: module_with(settings={"schedule": Schedule(2, "linear")}), [0.5, 1, 1, 0.75, 0.5, 0.25]),
    "each epoch": (lambda: scheduled(halving), [1, 1, 0.5, 0.5, 0.25, 0.25]),
    "every third step": (lambda: scheduled(halving, interval="step", frequency=3), [1, 1, 1, 0.5, 0.5, 0.5]),
    "plateau": (lambda: scheduled(never_improving, monitor="val/loss"), [1, 1, 1, 1, 0.5, 0.5]),
}


@pytest.mark.parametrize("name", RECIPES)
def test_a_schedule_is_followed_and_resumes(name, device):
    (make, factors), when = RECIPES[name], {"every_n_train_steps": 3}
    savers = [ModelCheckpoint("batch", "{step}", save_top_k=-1, **when)]
    savers += [ModelCheckpoint("validation", "{step}", save_top_k=-1, save_on_train_epoch_end=False)]
    dense, tables, losses = run(make(), device, savers, enable_checkpointing=True)
    assert dense == tables == factors
    for path, done in {"batch/step=3.ckpt": 3, "validation/step=4.ckpt": 4}.items():
        resumed = run(make(), device, ckpt_path=path)
        assert resumed[:2] == (factors[done:], factors[done:])
        assert_same_losses(resumed[2], losses[done:], device)


def test_schedules_count_optimizer_steps():
    module = scheduled(halving, {"table_schedule": Schedule(4)}, interval="step")
    dense, tables, _ = run(module, accumulate_grad_batches=2)
    assert (dense, tables) == ([1, 1, 0.5, 0.5, 0.25, 0.25], [0.25, 0.25, 0.5, 0.5, 0.75, 0.75])


def test_the_tables_reach_their_own_rate_at_the_peak_of_a_cycle():
    module = scheduled(lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.3, 6, pct_start=0.5), interval="step")
    dense, tables, _ = run(module)
    assert (max(dense), max(tables)) == (3, 1)


@pytest.mark.parametrize(
    ("hook", "config", "factors"),
    [
        ("on_train_batch_end", {}, [1, 0.5, 0.25, 0.125]),
        ("on_train_batch_end", {"interval": "step"}, [1, 0.5, 0.25, 0.125]),
        ("on_train_epoch_end", {}, [1, 1, 0.5, 0.5]),
    ],
)
def test_a_scheduler_that_the_program_steps_is_not_stepped_twice(hook, config, factors):
    def step(self, *args):
        getattr(DLRM, hook)(self, *args)
        self.lr_schedulers().step()

    unwatched = lr_scheduler.ExponentialLR.step
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "This program steps")
        assert run(scheduled(halving, methods={hook: step}, **config), max_epochs=2)[:2] == (factors, factors)
    assert lr_scheduler.ExponentialLR.step is unwatched


def test_a_program_that_steps_later_than_its_interval_is_told():
    module = scheduled(halving, None, {"on_train_epoch_end": lambda self: self.lr_schedulers().step()}, interval="step")
    with pytest.warns(UserWarning, match=r"1 step\(s\) were trained at the interval's rates"):
        assert run(module, max_epochs=2)[0] == [1, 0.5, 0.5, 0.5]


def test_a_plateau_without_a_monitor_is_not_left_silently():
    with pytest.warns(UserWarning, match="ReduceLROnPlateau was never stepped. Give it a monitor"):
        run(scheduled(never_improving), max_epochs=1)


@pytest.mark.parametrize(("algorithm", "order"), [("norm", 2), ("value", torch.inf)])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_clipping_bounds_the_dense_update_and_leaves_the_tables(algorithm, order, precision, device):
    def first_step(**settings):
        def note(*_):
            states.append(torch.nn.utils.parameters_to_vector(module.recommender.model.parameters()).detach())

        module, states = module_with(), []
        noting = LambdaCallback(on_train_batch_start=note, on_train_batch_end=note)
        fit(module, tiny.data("dlrm"), device, [noting], max_steps=1, precision=precision, **settings)
        return (states[1] - states[0]).norm(order).item(), module.recommender.tables.sharded_state()["weighted.weight"]

    (free, rows), (clipped, same) = first_step(), first_step(gradient_clip_val=0.01, gradient_clip_algorithm=algorithm)
    assert free > 2 * clipped
    assert clipped == pytest.approx(0.1 * 0.01, rel=1e-3)
    torch.testing.assert_close(same, rows)


HOOKS = (
    *("setup", "configure_model", "on_train_start", "on_train_epoch_end", "on_train_end", "on_before_optimizer_step"),
    *("on_validation_start", "on_validation_end", "on_validation_epoch_end", "on_test_epoch_end"),
    *("on_save_checkpoint", "on_load_checkpoint"),
)


def whole_run(base=DLRM, **methods):
    """Trains, resumes and tests."""
    settings = {"max_epochs": 2, "val_check_interval": 2, "gradient_clip_val": 0.01}
    first, data = module_with(base, {"pipeline": "prefetch"}, **methods), tiny.data("dlrm", batches=3, eval_batches=1)
    trainer, losses = fit(first, data, max_steps=4, **settings)
    trainer.save_checkpoint("saved")
    trainer, rest = fit(
        module := module_with(base, {"pipeline": "prefetch"}, **methods), data, ckpt_path="saved", **settings
    )
    validated = trainer.callback_metrics["val/loss"].item()
    return losses + rest, validated, trainer.test(module, data, verbose=False), module._hook_calls


@cache
def plain_run():
    return whole_run()


@pytest.mark.parametrize("how", ["without super", "in a mixin", "with super"])
def test_overriding_hooks_neither_loses_nor_repeats_their_work(how):
    def override(name):
        def hook(self, *args, **kwargs):
            called.add(name)
            if how == "with super":
                getattr(DLRM, name)(self, *args, **kwargs)

        return hook

    called, methods = set(), {name: override(name) for name in HOOKS}
    outcome = whole_run((type("Mixin", (), methods), DLRM)) if how == "in a mixin" else whole_run(**methods)
    assert outcome == plain_run()
    assert len(outcome[0]) == 6
    assert called == set(HOOKS)


def test_a_subclass_may_judge_its_validation_itself():
    module = module_with(validation_step=lambda self, batch: self.log("val/mine", 1.0, batch_size=1))
    assert list(fit(module, tiny.data("dlrm", batches=1))[0].callback_metrics) == ["val/mine"]


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (module_with, {"callbacks": [WeightAveraging()]}, "WeightAveraging averages copies"),
        (module_with, {"callbacks": [StochasticWeightAveraging(0.01)]}, "StochasticWeightAveraging averages copies"),
        (lambda: module_with(training_step=lambda self, batch, batch_idx: None), {}, "must return super"),
        (lambda: scheduled(halving, {"schedule": Schedule(2)}), {}, "Remove that, or model.schedule"),
        (lambda: scheduled(never_improving, monitor="val/los"), {}, "Did you mean 'val/loss'"),
        (lambda: module_with(settings={"schedule": Schedule(0, "cosine")}), {"max_epochs": -1}, "has no end"),
    ],
)
def test_what_would_not_work_is_refused_in_a_line(make, settings, message):
    with pytest.raises(UsageError, match=message) as refusal:
        fit(make(), tiny.data("dlrm", batches=1), **settings)
    assert "\n" not in str(refusal.value)


def command_line(*flags):
    features = {"plain": {"ids": {"max": 99}}}
    config = {
        "trainer": {"max_epochs": 3, "devices": 1, "accelerator": "cpu", "enable_checkpointing": False},
        "model": {"class_path": "DLRM", "init_args": {"tables": {"plain": {"dim": 8}}}},
        "data": {"class_path": "SyntheticClicks", "init_args": {"features": features, "batch_size": 8, "batches": 2}},
        "record": False,
    }
    Path("fit.yaml").write_text(yaml.safe_dump(config))
    small = "--model.network.bottom=[8]", "--model.network.top=[8]", "--data.eval_batches=1"
    return RecCLI(["fit", "--config=fit.yaml", "--trainer.enable_progress_bar=false", *small, *flags]).trainer


@pytest.mark.parametrize(
    ("flags", "rule", "rates"),
    [
        (
            "--optimizer=Adagrad --optimizer.lr=0.08 --lr_scheduler=StepLR --lr_scheduler.step_size=2",
            "Adagrad",
            [0.08] * 4 + [0.008] * 2,
        ),
        (
            "--lr_scheduler=ReduceLROnPlateau --lr_scheduler.monitor=val/loss --lr_scheduler.patience=0 "
            "--lr_scheduler.threshold=0.99",
            "Adam",
            [0.001] * 4 + [0.0001] * 2,
        ),
        ("--model.schedule.warmup_steps=2", "Adam", [0.0005] + [0.001] * 5),
    ],
)
def test_the_command_line_takes_a_recipe_and_a_monitor_logs_it(flags, rule, rates):
    monitor = "--trainer.callbacks+=LearningRateMonitor", "--trainer.callbacks.logging_interval=step"
    trainer = command_line(*flags.split(), *monitor, "--trainer.log_every_n_steps=1")
    logged = pd.read_csv(Path(trainer.logger.log_dir, "metrics.csv")).dropna(subset=f"lr-{rule}")
    assert logged[f"lr-{rule}"].tolist() == pytest.approx(rates)


def test_an_experiments_optimizer_replaces_the_models_with_a_warning():
    recipe = {"optimizer": {"class_path": "SGD", "lr": 0.2, "momentum": 0.9}, "model.optimizer.lr": 0.5}
    recipe |= {"lr_scheduler": {"class_path": "ExponentialLR", "gamma": 0.9}, "lr_scheduler_interval": "step"}
    with pytest.warns(UserWarning, match="model.optimizer is not used"):
        module = dry_run("smoke", "dlrm", recipe).model
    assert state_per_weight(module.chosen_optimizer) == 1
    (optimizer,), (config,) = module.learning_rates.configure(module.chosen_optimizer([torch.zeros(1)]))
    assert (optimizer.defaults["lr"], config.scheduler.gamma, config.interval) == (0.2, 0.9, "step")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"optimizer": {"class_path": "SGD", "lr": -1}}, "optimizer: Invalid learning rate"),
        ({"optimizer": {"class_path": "Adam", "rate": 1}}, "Unknown key 'rate' under optimizer"),
        ({"optimizer": "Adamm"}, "There is no class 'Adamm'. Did you mean 'Adam'"),
        ({"optimizer": "LBFGS"}, "LBFGS runs each batch several times"),
        ({"optimizer": "SparseAdam"}, "optimizer: .*dense gradients"),
        ({"lr_scheduler": "ConstantLR", "model.schedule.warmup_steps": 2}, "Both model.schedule and lr_scheduler"),
        ({"lr_scheduler": {"class_path": "ReduceLROnPlateau", "monitor": "train/loss"}}, "Monitor a val/ metric"),
        ({"model.table_schedule.final_factor": 0.1}, "Set decay"),
    ],
)
def test_a_bad_recipe_is_refused_before_training(override, message):
    with pytest.raises(UsageError, match=message):
        dry_run("smoke", "dlrm", override)
