import json
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import yaml
from click_logs import write_bags, write_ruled_clicks
from helpers import ROOT, artifact, fit, make_trainer, recbench, stored_rows, stored_runs
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import mannwhitneyu
from sklearn.metrics import log_loss, roc_auc_score

from recbench.data import ClickLog
from recbench.data.clicks import shuffled
from recbench.data.files import ClickColumns
from recbench.embeddings import Table, TableOptimizer
from recbench.errors import UsageError
from recbench.models.dlrm import DLRMConfig
from recbench.training import DLRM, DenseOptimizer, ShardedStrategy

SPLITS = ("train", "val", "test")


def numbered_log(rows, **settings):
    """Each row's dense value is its number."""
    Path("clicks.csv").write_text("label,number,ad\n" + "".join(f"{n % 2},{n}.0,a{n % 7}\n" for n in range(rows)))
    columns = ClickColumns("label", ("number",), ("ad",))
    return ClickLog("clicks.csv", columns, log_dense=False, **({"batch_size": 8} | settings))


def epoch_of(data, split, ranks=1, epoch=0):
    batches = []
    for rank in range(ranks):
        data.trainer = SimpleNamespace(global_rank=rank, world_size=ranks)
        batches += [data.batch(split, epoch, index) for index in range(data.batch_count(split))]
    return batches


def numbers(batches):
    return [int(number) for batch in batches for number in batch.dense[:, 0]]


def auc(scores, labels):
    return mannwhitneyu(scores[labels == 1], scores[labels == 0]).statistic / labels.sum() / (1 - labels).sum()


@given(st.integers(1, 3000), st.integers(0, 9))
def test_shuffling_permutes_and_needs_only_the_places_asked_for(size, seed):
    whole = shuffled(np.arange(size), size, np.random.default_rng(seed))
    assert sorted(whole) == list(range(size))
    assert shuffled(np.arange(0, size, 7), size, np.random.default_rng(seed)).tolist() == whole[::7].tolist()


@pytest.mark.parametrize("max_ids", [None, 5])
@pytest.mark.parametrize("split", ["train", "val"])
def test_a_batch_has_each_rows_ids_under_the_models_numbers(split, max_ids):
    rng, tables = np.random.default_rng(0), {}
    for name, ids in {"train": 9, "val": 14}.items():  # So some of the validation's are unknown.
        bags = {bag: [rng.integers(ids, size=rng.integers(20)) for _ in range(150)] for bag in ("words", "tags")}
        singles = {single: rng.integers(ids, size=150) for single in ("ad", "site")}
        rest = {"label": np.arange(150) % 2, "number": np.arange(150.0), "w": [each / 4 for each in bags["words"]]}
        tables[name] = pd.DataFrame(singles | bags | rest)
        tables[name].to_parquet(f"{name}.parquet")
    columns = ClickColumns("label", ("number",), ("ad", "site"), ("words", "tags"), id_weights={"words": "w"})
    data = ClickLog("train.parquet", columns, 0, 0, max_ids, False, val_path="val.parquet", batch_size=75, workers=1)
    with pytest.warns(UserWarning, match="no row for"):
        known = {name: [int(each) for each in ids.to_pylist()] for name, ids in data.id_vocabulary().ids.items()}

    batches = list(data.train_dataloader() if split == "train" else data.val_dataloader())
    assert sorted(numbers(batches)) == list(range(150))
    for batch in batches:
        for name, found in (batch.ids.to_dict() | batch.weighted_ids.to_dict()).items():
            cells = [np.atleast_1d(cell) for cell in tables[split][name][numbers([batch])]]
            kept = [[each for each in cell if each in known[name]] for cell in cells]
            flat = [each for cell in kept for each in cell]
            assert found.lengths().tolist() == list(map(len, kept))
            assert found.values().tolist() == [known[name].index(each) % (max_ids or 99) for each in flat]
            assert name != "words" or found.weights().tolist() == [each / 4 for each in flat]


def test_a_batch_is_spread_evenly_over_a_huge_log():
    rows = shuffled(np.arange(10_000), 4 * 10**9, np.random.default_rng(0))
    assert np.bincount(rows // (4 * 10**8)) == pytest.approx(np.full(10, 1000), rel=0.12)


@pytest.mark.parametrize("ranks", [1, 2, 3, 7])
def test_each_row_is_in_one_batch_of_one_rank(ranks):
    data = numbered_log(211, val_share=0.2)
    for split, rows in zip(SPLITS, (range(148), range(148, 190), range(190, 211)), strict=True):
        batches = epoch_of(data, split, ranks)
        assert sorted(numbers(batches)) == list(rows)
        sizes = [len(batch.labels) for batch in batches]
        assert max(sizes) <= min(8, min(sizes) + 1)
        for batch in batches:
            assert batch.labels.tolist() == [number % 2 for number in numbers([batch])]
            assert batch.ids.values().tolist() == [number % 7 for number in numbers([batch])]


def test_the_order_depends_on_the_seed_and_the_epoch():
    def order(epoch=0, **settings):
        return tuple(numbers(epoch_of(numbered_log(100, **settings), "train", epoch=epoch)))

    assert order() == order()
    assert len({order(), order(epoch=1), order(seed=1), order(shuffle=False)}) == 4
    assert order(epoch=1, shuffle=False) == tuple(range(80))


def test_values_are_transformed_and_any_column_name_gets_a_table():
    Path("clicks.csv").write_text("label,x,ad id,ad-id,type\n1,,a,a,a\n0,-3,b,a,\n1,99,c,b,a\n0,0,d,a,a\n")
    columns = ClickColumns("label", ("x",), ("ad id", "ad-id", "type"))
    data = ClickLog("clicks.csv", columns, val_share=0, test_share=0, max_ids=3, batch_size=4)
    assert {each.name: each.id_count for each in data.schema.features} == {"ad_id": 3, "ad_id_": 2, "type_": 2}
    (batch,) = epoch_of(data, "train")
    assert batch.dense[:, 0].tolist() == pytest.approx([0, -np.log(4), np.log(100), 0])
    assert sorted(np.bincount(batch.ids["ad_id"].values())) == [1, 1, 2]
    _, losses = fit(DLRM(tables={"categorical": Table(4)}, network=DLRMConfig([4], [4])), data)
    assert np.isfinite(losses).tolist() == [True]


def test_what_cannot_be_split_is_refused():
    with pytest.raises(UsageError, match=r"Criteo.*DATA=PATH"):
        ClickLog(batch_size=4).describe()
    with pytest.raises(UsageError, match="less than 1"):
        numbered_log(9, val_share=0.5, test_share=0.5)
    with pytest.raises(UsageError, match="none is left to train on"):
        numbered_log(2).batch_count("train")
    with pytest.raises(UsageError, match=r"2 val rows.*3 ranks"):
        epoch_of(numbered_log(20), "val", ranks=3)


def test_every_row_of_the_criteo_sample_is_used_once():
    path = Path(os.environ.get("RECBENCH_DATA_DIR", ""), "criteo-sample.tsv")
    if not path.exists():
        pytest.skip("RECBENCH_DATA_DIR has no criteo-sample.tsv")
    lines = [line.split("\t") + [""] * 13 for line in path.read_text().splitlines()]
    data = ClickLog(str(path), log_dense=False, batch_size=64)
    batches = [batch for split in SPLITS for batch in epoch_of(data, split, ranks=3)]
    used = np.concatenate([np.column_stack([batch.labels, batch.dense]) for batch in batches])
    assert len(used) == 1000
    assert used[:, 0].sum() == 205
    assert len(data.schema.features) == 26
    assert sorted(used.tolist()) == sorted([float(field or 0) for field in line[:14]] for line in lines)


def test_bags_and_their_weights_reach_the_batch():
    Path("clicks.csv").write_text("label,x,ad,tags,words,counts\n1,1,a,p^q^p,u,2\n0,2,b,,v^u,3^0.5\n1,3,a,q,,\n")
    columns = ClickColumns("label", ("x",), ("ad",), bags=("tags", "words"), id_weights={"words": "counts"})
    batch = ClickLog("clicks.csv", columns, 0, 0, batch_size=3).batch("train", 0, 0)
    assert [each.tolist() for each in batch.ids["tags"].to_dense()] == [[0, 1, 0], [], [1]]
    assert [each.tolist() for each in batch.weighted_ids["words"].to_dense()] == [[0], [1, 0], []]
    assert batch.weighted_ids.weights().tolist() == [2, 3, 0.5]


def test_several_labels_and_the_samples_weights_give_the_loss_and_the_quality():
    rng = np.random.default_rng(0)
    labels, weights = rng.integers(2, size=(200, 2)), rng.integers(4, size=200)
    frame = pd.DataFrame({"click": labels[:, 0], "buy": labels[:, 1], "w": weights, "dense_x": 1})
    frame.assign(ad_id=rng.integers(9, size=200)).to_csv("clicks.csv", index=False)
    data = ClickLog("clicks.csv", ClickColumns(("click", "buy"), weight="w"), 0.5, 0, batch_size=100)
    metrics = fit(module := tiny.click_module(), data)[0].callback_metrics
    output = module.recommender.eval()(data.batch("val", 0, 0))
    scores, labels, weights = output.logits.sigmoid().detach().numpy(), labels[100:], weights[100:]
    losses = [log_loss(labels[:, task], scores[:, task], sample_weight=weights) for task in range(2)]
    assert metrics["val/loss"] == pytest.approx(np.mean(losses), rel=1e-5)
    assert output.loss_sum.item() / output.loss_terms == pytest.approx(np.mean(losses) * weights.mean(), rel=1e-5)
    for task, name in enumerate(("click", "buy")):
        expected = roc_auc_score(labels[:, task], scores[:, task], sample_weight=weights)
        assert metrics[f"val/auc/{name}"] == pytest.approx(expected)


@pytest.mark.parametrize(("label", "lack"), [(0, "no click"), (1, "nothing but clicks")])
def test_validation_rows_of_one_outcome_are_named_before_training(label, lack):
    Path("clicks.csv").write_text("label,ad_id\n" + "0,a\n1,b\n" * 40 + f"{label},a\n" * 20)
    with pytest.warns(UserWarning, match=f"The 10 validation rows of clicks.csv have {lack} in 'label'"):
        ClickLog("clicks.csv", batch_size=8).check_first_batch("val")


@pytest.fixture
def one_thread(monkeypatch):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # On a busy machine, threads that wait for each other take ten times as long.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # Or Lightning's launcher would choose anew.
    yield
    torch.set_num_threads(threads)


def test_dlrm_learns_a_rule_of_bags_from_a_folder_and_keeps_it_on_another_day(device, one_thread):
    def module():
        network, rates = DLRMConfig([8], [32], "concat"), (DenseOptimizer(lr=0.003), TableOptimizer(lr=0.1))
        return DLRM(network, tables={"categorical": Table(8)}, optimizer=rates[0], table_optimizer=rates[1])

    def check(reached, labels, parts):
        best = auc(logits := sum(parts.values())[-10_000:], labels := labels[-10_000:])
        assert all(auc(logits - part[-10_000:], labels) < best - 0.03 for part in parts.values())
        print(f"AUC: {reached:.4f}, and {best:.4f} at best")
        assert reached == pytest.approx(best, abs=0.01)

    settings = {"columns": ClickColumns(id_weights={"words": "word_weights"}), "batch_size": 512}
    first, second = write_bags("day1", 1, 50_000), write_bags("day2", 2, 20_000)
    trainer, _ = fit(module(), ClickLog("day1", val_share=0.2, test_share=0, **settings), device, max_epochs=3)
    check(trainer.callback_metrics["val/auc"].item(), *first)
    trainer.save_checkpoint("saved")
    tester = make_trainer(device, strategy=ShardedStrategy())
    check(tester.test(module(), ClickLog("day2", test_share=0.5, **settings), "saved")[0]["test/auc"], *second)


@pytest.mark.parametrize("fast", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_dlrm_learns_a_known_rule_as_well_as_can_be(device, fast, one_thread):
    if fast and device == "cpu":
        pytest.skip("CUDA graphs need a GPU")
    rows, held_out = 250_000, slice(225_000, None)
    labels, parts = write_ruled_clicks("clicks.csv", rows)
    logits = sum(parts.values())
    best = auc(logits[held_out], labels[held_out])
    for part in parts.values():  # So a model that misses any one part fails.
        assert auc((logits - part)[held_out], labels[held_out]) < best - 0.03

    model = DLRM(
        tables={"categorical": Table(8)},
        network=DLRMConfig([32], [64, 32]),
        optimizer=DenseOptimizer(lr=0.003),
        table_optimizer=TableOptimizer(lr=0.1),
        **{"compile": True, "cuda_graph": True, "lookup_dtype": "bf16"} if fast else {},
    )
    data = ClickLog("clicks.csv", test_share=0, batch_size=1024)
    trainer, _ = fit(model, data, device, max_epochs=4, precision="bf16-mixed" if fast else "32-true")
    reached = trainer.callback_metrics["val/auc"].item()
    print(f"AUC: {reached:.4f}, and {best:.4f} at best")
    assert reached == pytest.approx(best, abs=0.01)


@pytest.mark.slow
def test_criteo_gives_the_same_quality_on_one_rank_and_on_three_uneven_ones():
    write_ruled_clicks("clicks.csv", 2001)
    shardings = {"site": "row_wise", "segment": "table_wise", "ad": "data_parallel"}
    flags = [f"--set=model.tables.{name}={{dim: 16, sharding: {sharding}}}" for name, sharding in shardings.items()]
    flags += ["--data=clicks.csv", "--size=small", "--set=model.tables.noise={dim: 16, dynamic: true, rows: 3000}"]
    criteo = yaml.safe_load((ROOT / "experiments/criteo.yaml").read_text())
    del criteo["small"]["data"]["batch_size"]
    criteo["variants"] = {f"on-{ranks}": {"trainer.devices": ranks, "data.batch_size": 96 // ranks} for ranks in (1, 3)}
    Path("criteo.yaml").write_text(yaml.safe_dump(criteo, sort_keys=False))
    recbench("run", "criteo.yaml", *flags)
    alone, shared = sorted(stored_runs("criteo"), key=lambda run: run.info.run_name)
    assert stored_rows(shared).groupby("rank").size().tolist() == [17] * 3
    for metric in ("val/auc", "val/ne"):
        assert shared.data.metrics[metric] == pytest.approx(alone.data.metrics[metric], rel=1e-3)
    assert json.loads(artifact(shared, "split.json").read_text())["rows"] == {"train": 1601, "val": 200, "test": 200}
    assert stored_rows(shared)["samples"].sum() == 1601
