"""Static tables in row stores train as FBGEMM's do, and checkpoints move between the two."""

from pathlib import Path

import numpy as np
import pytest
import store_jobs
from store_jobs import run
from test_ranks import launch


@pytest.mark.parametrize("optimizer", ["sgd", "rowwise_adagrad", "adagrad", "adam"])
def test_a_checkpoint_goes_on_under_the_other_kernels(optimizer, device):
    unbroken = run("fbgemm", 1, device, optimizer)[1]
    for before, after in [("fbgemm", "recbench"), ("recbench", "fbgemm")]:
        trainer, first = run(before, 1, device, optimizer, max_steps=3)
        trainer.save_checkpoint(before)
        assert first + run(after, 1, device, optimizer, ckpt_path=before)[1] == pytest.approx(unbroken, rel=2e-5)


def test_three_ranks_train_like_one_and_swap_checkpoints_with_fbgemm():
    unbroken = run("fbgemm")[1]
    run("fbgemm", max_steps=3)[0].save_checkpoint("theirs")
    ranks = launch("stores", 3, Path.cwd(), script=store_jobs.__file__)
    losses = {name: np.mean([rank[name] for rank in ranks], axis=0).tolist() for name in ranks[0]}
    assert losses["first"] + losses["rest"] == pytest.approx(unbroken, rel=2e-5)
    assert run("fbgemm", ckpt_path="ours")[1] == pytest.approx(unbroken[3:], rel=2e-5)
    for kind in ("dlrm", "ranking"):
        assert losses[kind] == pytest.approx(run("fbgemm", kind=kind)[1], rel=2e-2)
