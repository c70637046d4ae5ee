"""Two gloo ranks, against one rank that trains on both their batches."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import rank_jobs
import tiny
import torch
from helpers import child_environment, fit
from recbench.embeddings.hashing import initial_rows
from torchrec import KeyedJaggedTensor

from recbench.data import SyntheticClicks, SyntheticSequences, keyed_ids
from recbench.errors import UsageError

each_case = pytest.mark.parametrize("case", rank_jobs.CASES, ids="-".join)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    rng = np.random.default_rng(0)
    rows = [f"{user},{item},0" for user in range(21) for item in rng.choice(40, rng.integers(2, 9), replace=False)]
    (folder / "log.csv").write_text("\n".join(["user,item,time", *rows]))
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    on_cpu = child_environment() | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([*launcher, rank_jobs.__file__], cwd=folder, env=on_cpu, check=True)
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [torch.load(folder / f"rank{rank}.pt", weights_only=False) for rank in range(2)]


def join(parts):
    first = parts[0]
    if isinstance(first, KeyedJaggedTensor):
        keys = first.keys()
        weights = first.weights_or_none()
        if weights is not None:
            weights = np.concatenate([part[key].weights() for key in keys for part in parts])
        lengths = {key: np.concatenate([part[key].lengths() for part in parts]) for key in keys}
        ids = {key: np.concatenate([part[key].values() for part in parts]) for key in keys}
        return keyed_ids({key: (lengths[key], ids[key]) for key in keys}, weights)
    return {torch.Tensor: torch.cat, np.ndarray: np.concatenate}.get(type(first), lambda _: None)(parts)


def both_ranks_data(kind):
    class Joined(SyntheticClicks if kind == "dlrm" else SyntheticSequences):
        def batch(self, *position):
            halves = []
            for rank in range(2):
                half = tiny.data(kind)
                half.trainer = SimpleNamespace(global_rank=rank)
                halves.append(half.batch(*position))
            return type(halves[0])(**{name: join([vars(half)[name] for half in halves]) for name in vars(halves[0])})

    return tiny.data(kind, Joined)


def mean_losses(ranks, case, key="losses"):
    return np.mean([rank[case][key] for rank in ranks], axis=0).tolist()


def all_rows(ranks, case, table):
    first, second = (rank[case]["rows"].get(table, {}) for rank in ranks)
    assert not first.keys() & second.keys()
    if case[1] == "row_wise":
        assert first
        assert second
    return first | second


@each_case
def test_two_ranks_train_like_one(ranks, case):
    module = rank_jobs.make_module(*case)
    alone = rank_jobs.outcome(module, *fit(module, both_ranks_data(case[0]), **rank_jobs.TRAINING))
    assert mean_losses(ranks, case) == pytest.approx(alone["losses"], rel=1e-4)
    assert ranks[0][case]["quality"] == ranks[1][case]["quality"] == pytest.approx(alone["quality"], rel=1e-4)
    torch.testing.assert_close(ranks[0][case]["dense"], ranks[1][case]["dense"], rtol=0, atol=0)
    torch.testing.assert_close(ranks[0][case]["dense"], alone["dense"], rtol=1e-3, atol=1e-5)
    for table, rows in alone["rows"].items():
        sharded = all_rows(ranks, case, table)
        assert sharded.keys() == rows.keys()
        np.testing.assert_allclose([sharded[id_] for id_ in rows], list(rows.values()), rtol=1e-3, atol=1e-5)


@each_case
def test_untouched_rows_stay_bit_identical(ranks, case):
    data, table = both_ranks_data(case[0]), {"ranking": "item", "dlrm": "plain_0"}[case[0]]
    batches = [data.batch("train", epoch, index) for epoch in range(2) for index in range(6)]
    touched = {id_ for batch in batches for id_ in batch.ids[table].values().tolist()}
    rows = all_rows(ranks, case, table)
    initial = initial_rows(0, table, torch.arange(1000), 16, 0.05).tolist()
    changed = {id_ for id_, row in rows.items() if row != initial[id_]}
    assert changed <= touched
    assert len(changed) > len(touched) / 2
    assert set(rows) == (touched if case[1] == "dynamic" else set(range(1000)))


def test_both_pipelines_give_the_same_losses(ranks):
    for kind, layout, pipeline in rank_jobs.CASES:
        assert mean_losses(ranks, (kind, layout, pipeline)) == mean_losses(ranks, (kind, layout, "base"))


@each_case
def test_a_sharded_checkpoint_continues_the_run(ranks, folder, case):
    expected = mean_losses(ranks, case)[3:]
    assert mean_losses(ranks, case, "resumed") == pytest.approx(expected, rel=1e-6)

    def resume_on_one_rank():
        path = folder / "-".join(case) / "step=3.ckpt"
        return fit(rank_jobs.make_module(*case), both_ranks_data(case[0]), ckpt_path=path, **rank_jobs.TRAINING)[1]

    if case[1] == "dynamic":
        with pytest.raises(UsageError, match="only on the 2 rank"):
            resume_on_one_rank()
    else:
        assert resume_on_one_rank() == pytest.approx(expected, rel=1e-4)


def test_retrieval_quality_is_exact_over_uneven_batches(ranks, folder):
    alone = rank_jobs.untrained_retrieval(folder)["quality"]
    assert alone["val/hr_at_10"] > 0
    assert ranks[0]["retrieval"]["quality"] == pytest.approx(alone)


def test_a_straggler_shows_as_the_other_ranks_wait(ranks):
    waiting, straggling = (rank["steps"] for rank in ranks)
    assert (waiting["rank"].tolist(), straggling["rank"].tolist()) == ([0] * 6, [1] * 6)
    assert (waiting.comm_wait_ms[1:] > 300).tolist() == [False, False, True, True, True]
    assert (straggling.comm_wait_ms[1:] < 300).all()
