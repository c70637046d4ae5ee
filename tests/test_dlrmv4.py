"""MLPerf's DLRMv4, and its workload."""

import os
import re
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import yaml
from helpers import fit, make_trainer
from test_padding import assert_same, one_pass, padded
from test_ranking_logs import FEATURES, RATED, TABLES, events, log
from triton_tools import KERNEL_DEVICE, poisoned_memory, quick_interpreter  # noqa: F401

from recbench.data import Distribution, Feature, SequenceBatch, SequenceSchema, keyed_ids
from recbench.data.batch import by_feature, put_together, take_apart
from recbench.data.checks import check_batch
from recbench.data.distinct import with_distinct_ids
from recbench.embeddings import TableOptimizer
from recbench.errors import UsageError
from recbench.kernels import BucketedAttention, FusedOps, PlainOps, TritonAttention
from recbench.models.dlrmv4 import DLRMv4Config, DLRMv4Encoder, DLRMv4Model
from recbench.models.hstu import hstu_flops
from recbench.runner import experiment
from recbench.training import DenseOptimizer, Schedule, ShardedStrategy
from recbench.training.cli import DryRun

REFERENCE = Path(os.environ.get("RECBENCH_DATA_DIR", ""), "dlrmv4-tiny.npz")
OF_EVENTS = ("item", "artist", "album")
OUR_NAMES = {
    r"layer\.(\d)\.W1": r"encoder.layers.\1.uvqk.weight",
    r"layer\.(\d)\.b1": r"encoder.layers.\1.uvqk.bias",
    r"layer\.(\d)\.W2": r"encoder.layers.\1.output.weight",
    r"layer\.(\d)\.norm1(.*)": r"encoder.layers.\1.input_norm\2",
    r"layer\.(\d)\.norm2(.*)": r"encoder.layers.\1.attention_norm\2",
    r"(position|age)": r"encoder.encoding.\1s",
    r"(\w+_mlp.*|context.*|action_vectors|candidate_action)": r"encoder.\1",
}


def build(config, schema, dims, attention=None, ops=None, **settings):
    torch.manual_seed(0)
    encoder = DLRMv4Encoder(config, schema, dims, attention or BucketedAttention(), ops or PlainOps(), **settings)
    encoder.candidates_only = True
    return DLRMv4Model(config, encoder, dims)


def as_ours(file, kind):
    """The reference's weights or their gradients, under our names and in our layouts."""
    found = {key.partition("/")[2]: torch.from_numpy(file[key]) for key in file if key.startswith(f"{kind}/")}
    ours = {}
    for name, values in found.items():
        own = next((match.expand(to) for old, to in OUR_NAMES.items() if (match := re.fullmatch(old, name))), name)
        ours[own] = values.T if name.endswith(("W1", "W2")) else values[:32] if name == "age" else values
    return ours


@pytest.mark.skipif(not REFERENCE.is_file(), reason="needs RECBENCH_DATA_DIR with dlrmv4-tiny.npz")
@pytest.mark.parametrize("distinct_inputs", [False, True])
@pytest.mark.parametrize("candidates_only", [False, True])
def test_it_reproduces_mlperfs_reference(candidates_only, distinct_inputs, device):
    file, context = np.load(REFERENCE), [f"context_{number}" for number in range(8)]
    features = [Feature(name, 200, per_item=name in OF_EVENTS) for name in (*context, *OF_EVENTS)]
    schema = SequenceSchema(tuple(features), 55, candidates=True, tasks=1, timestamps=True, action_bits=3)
    config = DLRMv4Config(3, 32, 2, 16, dropout=0, input_dropout=0, input_hidden=24, last_age=31)
    model = build(config, schema, dict.fromkeys([*context, *OF_EVENTS], 16)).to(device)
    model.load_state_dict(as_ours(file, "weight"))
    model.encoder.candidates_only = candidates_only

    # The file has rows and no ids, so an id is a row's number. The candidates' come last.
    lengths, ones = file["input/lengths"], np.ones(6, np.int64)
    ends = lengths.cumsum()
    numbers = np.insert(np.arange(ends[-1]), ends, ends[-1] + np.arange(6))
    ids = keyed_ids(dict.fromkeys(context, (ones, np.arange(6))) | dict.fromkeys(OF_EVENTS, (lengths + 1, numbers)))
    rest = {"timestamps": np.insert(file["input/seconds"], ends, file["input/candidate_seconds"])}
    rest |= {"action_bits": np.insert(file["input/actions"], ends, 7), "labels": file["input/labels"]}
    batch = SequenceBatch.of(ids, lengths + 1, ones, **{name: torch.from_numpy(each) for name, each in rest.items()})
    batch = (with_distinct_ids(batch, model.encoder.inputs) if distinct_inputs else batch).to(torch.device(device))
    inputs = {
        name: torch.tensor(file[f"input/{name}"], requires_grad=True) for name in ("context", "history", "candidate")
    }
    tables = *inputs["context"].unbind(1), *torch.cat([inputs["history"], inputs["candidate"]]).unbind(1)
    rows = {name: table.to(device)[batch.ids[name].values()] for name, table in zip(ids.keys(), tables, strict=True)}

    output = model(batch, rows)
    (loss := output.loss_sum / output.loss_terms).backward()
    found = {"probability": output.logits.sigmoid()[:, 0], "loss": loss}
    expected = {name: torch.from_numpy(file[f"output/{name}"]) for name in found}
    found |= {name: each.grad for name, each in (inputs | dict(model.named_parameters())).items()}
    expected |= {name: torch.from_numpy(file[f"input_grad/{name}"]) for name in inputs} | as_ours(file, "weight_grad")
    assert found.keys() == expected.keys()
    for name, wanted in expected.items():  # Relative, as many gradients are themselves far under 1e-5.
        assert (found[name].cpu() - wanted).norm() <= 1e-5 * wanted.norm(), name


def inputs_for(data, device="cpu", groups=None):
    """A batch and its rows, and each feature's width."""
    batch, dims = data.batch("train", 0, 0), {feature.name: 16 for feature in data.schema.features}
    batch = with_distinct_ids(batch, groups) if groups else batch
    table = torch.randn(1000, 16, generator=torch.Generator().manual_seed(1))
    rows = {name: table[ids % 1000].to(device) for name, (_, ids) in by_feature(batch.ids).items()}
    return batch.to(torch.device(device)), rows, dims


@pytest.mark.usefixtures("poisoned_memory", "quick_interpreter")
def test_the_fused_path_matches_the_plain_one():
    on_gpu = torch.device(KERNEL_DEVICE).type == "cuda"
    data = tiny.listening(batch_size=24, lengths=Distribution(max=400)) if on_gpu else tiny.listening(batch_size=3)
    config = tiny.dlrmv4({"width": 256, "head_dim": 128} if on_gpu else {}).config
    *_, dims = inputs_for(data)
    plain, fused = (
        build(config, data.schema, dims, *kernels).to(KERNEL_DEVICE)
        for kernels in ((), (TritonAttention(), FusedOps()))
    )
    plain.encoder.candidates_only = False

    def weights_gradients(model, groups=None, autocast=False):
        found = one_pass(model, *inputs_for(data, KERNEL_DEVICE, groups)[:2], autocast=autocast)
        return {name: each for name, each in found.items() if name not in dims}

    exact, found = weights_gradients(plain), weights_gradients(fused, fused.encoder.inputs, autocast=on_gpu)
    rounded = weights_gradients(plain, autocast=on_gpu)
    for name in exact.keys() - {"terms"}:  # No worse than the plain path's own rounding. The interpreter has no bf16.
        error, allowed = ((each[name] - exact[name]).norm() / exact[name].norm() for each in (found, rounded))
        assert error <= 3 * allowed + (1e-2 if on_gpu else 1e-4), name


def test_the_residual_stream_is_bf16_under_autocast():
    batch, rows, dims = inputs_for(data := tiny.listening())
    model, seen = build(tiny.dlrmv4().config, data.schema, dims), []
    for layer in model.encoder.layers:
        layer.register_forward_hook(lambda _, inputs, output: seen.extend([inputs[0].dtype, output.dtype]))
    one_pass(model, batch, rows, autocast=True)
    assert seen == [torch.bfloat16] * 4


def test_with_a_divisor_it_can_be_padded():
    batch, rows, dims = inputs_for(data := tiny.listening(batch_size=5))
    model = build(tiny.dlrmv4({"attention_divisor": 20}).config, data.schema, dims)
    assert_same(one_pass(model, *padded(model, batch, rows, lambda count: count + 9)), one_pass(model, batch, rows))
    with pytest.raises(UsageError, match=r"longest sequence.*attention_divisor"):
        tiny.dlrmv4(compile=True)


@pytest.mark.slow
def test_with_a_divisor_it_trains_alike_when_it_is_compiled_or_replayed(device, monkeypatch):
    def losses(**fast):
        return fit(tiny.dlrmv4({"layers": 1, "attention_divisor": 20}, **fast), tiny.listening(), device)[1]

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))  # Inductor would take a minute.
    assert losses(compile=True, cuda_graph=device == "cuda") == pytest.approx(losses(), rel=1e-3)


def test_flops_are_mlperfs():
    shape = DLRMv4Config().of_layers(), 0, np.array([2671]), np.array([1])
    assert hstu_flops(*shape) == pytest.approx(3 * 2672 * 512 * (6 * 512 * 7 + 7 * 2672), rel=1e-6)
    assert [round(hstu_flops(*shape, scored).item() / 1e9) for scored in (None, np.array([1]))] == [165, 118]


def full_size(batch_size):
    config = experiment.load(experiment.find("dlrmv4")).config("baseline", "full", [{"data.batch_size": batch_size}])
    Path("config.yaml").write_text(yaml.safe_dump(config))
    return DryRun(["fit", "--config=config.yaml", "--trainer.accelerator=cpu"]).datamodule


def test_histories_overlap_as_mlperfs_do():
    data = full_size(1024)
    batches = [by_feature(data.batch("train", 0, index).ids) for index in range(4)]
    shares = [np.mean([len(pd.unique(each[name][1])) / len(each[name][1]) for each in batches]) for name in OF_EVENTS]
    assert shares == pytest.approx([0.024, 0.006, 0.015], rel=0.1)
    tokens = np.concatenate([each["item"][0] for each in batches]) + len(data.schema.context)
    assert (len(data.schema.context), tokens.max()) == (8, 4096)
    assert tokens.std() > 1000
    data.batch_size = 256
    timed = [data.batch("train", 0, index).host_item_counts + 8 for index in range(10, data.batches)]
    assert np.mean(timed) == pytest.approx(2672, rel=0.005)


def test_a_users_next_sample_has_the_last_ones_candidate_in_its_history():
    data = tiny.listening(batch_size=30, lengths=Distribution(min=2, max=9))
    batch = data.batch("train", 0, 0)
    check_batch(batch, data.schema)
    ids, last = {name: ids for name, (_, ids) in by_feature(batch.ids).items()}, batch.host_item_counts.cumsum() - 1
    first, then = last[::3], last[1::3] - 1
    assert (ids["user"][::3] == ids["user"][1::3]).all()
    assert (ids["item"][first] == ids["item"][then]).all()
    assert batch.timestamps[first].equal(batch.timestamps[then])
    assert batch.labels[::3].equal(batch.action_bits[then] & 1)
    assert not batch.action_bits[last].any()
    frame = pd.DataFrame({name: ids[name] for name in OF_EVENTS})
    assert frame.groupby("item").album.nunique().max() == frame.groupby("album").artist.nunique().max() == 1

    assert put_together(take_apart(batch, data.schema), batch).action_bits.equal(batch.action_bits)
    batch.action_bits[0] = 8
    with pytest.raises(UsageError, match="action_bits has the value 8"):
        check_batch(batch, data.schema)


def test_it_learns_from_the_history():
    def entropy(longest):
        rates = {"optimizer": DenseOptimizer(lr=0.02), "table_optimizer": TableOptimizer(lr=0.01)}
        module = tiny.dlrmv4({"layers": 1, "width": 16}, schedule=Schedule(5, "linear"), **rates)
        lengths = Distribution(min=longest, max=longest)
        data = tiny.listening(lengths=lengths, batch_size=96, batches=100, eval_batches=15, samples_per_user=1)
        return fit(module, data)[0].callback_metrics["val/ne"]

    assert entropy(12) < min(0.85, entropy(0) - 0.08)


@pytest.mark.parametrize("columns", [RATED, RATED | FEATURES], ids=["bare", "features"])
def test_it_trains_on_a_log_and_predicts_from_its_checkpoint(columns, device):
    def module():
        return tiny.dlrmv4(tables=TABLES if "action" in columns else {"item": TABLES["item"]})

    trainer, losses = fit(module(), log(events(), columns), device, max_epochs=2)
    trainer.save_checkpoint("last.ckpt")
    again = make_trainer(device, strategy=ShardedStrategy())
    (results,) = again.validate(module(), log(events(), columns), "last.ckpt", verbose=False)
    assert np.isfinite(losses).all()
    assert results["val/ne"] == pytest.approx(trainer.callback_metrics["val/ne"].item())
    (table,) = make_trainer(device, strategy=ShardedStrategy()).predict(
        module(), log(events(), columns), ckpt_path="last.ckpt"
    )
    assert (table.column_names, len(table)) == (["user", "item", "score"], 20 * 3)


def test_a_candidate_of_a_log_is_scored_apart_from_the_others_and_its_own_action():
    batch, rows, dims = inputs_for(data := log(events(users=1), batch_size=1))
    model, candidates = build(tiny.dlrmv4().config, data.schema, dims), int(batch.candidate_counts)
    model(batch, {name: each.requires_grad_() for name, each in rows.items()}).logits[-1].sum().backward()
    reached = {name: rows[name].grad.any(dim=1).tolist() for name in ("item", "device", "action")}
    history, others = [True] * (len(rows["item"]) - candidates), [False] * (candidates - 1)
    assert candidates > 1
    assert reached["item"] == reached["device"] == [*history, *others, True]
    assert reached["action"] == [*history, *others, False]


def test_times_are_left_out_only_if_it_is_told_to():
    data = log(events().drop(columns="time"), RATED)
    with pytest.raises(UsageError, match=r"no timestamps.*network\.timed"):
        fit(tiny.dlrmv4(tables={"item": TABLES["item"]}), data)
    assert np.isfinite(fit(tiny.dlrmv4({"timed": False}, {"item": TABLES["item"]}), data)[1]).all()


def test_what_it_cannot_take_is_refused():
    with pytest.raises(UsageError, match="scores candidates"):
        fit(tiny.dlrmv4(tables=tiny.module("retrieval").tables), tiny.data("retrieval"))
    with pytest.raises(UsageError, match=r"cannot have 'artists'\. Did you mean 'artist'"):
        tiny.listening(crosses=[["user", "artists"]])
    with pytest.raises(UsageError, match="input_dropout"):
        DLRMv4Config(input_dropout=1)
