"""The balancer, and tensor and context parallelism, against one rank that trains on all the ranks' batches."""

import itertools
from functools import cache

import numpy as np
import parallel_jobs
import pytest
import torch
from parallel_jobs import DLRMV4, NO_SAVINGS, ON_FOUR, ON_TWO, UNEVEN, train, train_dlrmv4
from test_ranks import launch, mean_losses

SPLITS = ["1x4", "2x2", "4x1"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("parallel")


@pytest.fixture(scope="module")
def two(folder):
    return launch("on_two_ranks", 2, folder, script=parallel_jobs.__file__)


@pytest.fixture(scope="module")
def four(folder):
    return launch("on_four_ranks", 4, folder, script=parallel_jobs.__file__)


@pytest.fixture(scope="module")
def sharing(folder):
    return launch("sharing_a_gpu", 2, folder, gpu=True, script=parallel_jobs.__file__)


alone = cache(train)


def assert_trains_like(ranks, case, expected, tolerance=1e-4):
    assert mean_losses(ranks, case) == pytest.approx(expected["losses"], rel=tolerance)
    for rank in ranks:
        found = rank[case]
        assert found["quality"] == pytest.approx(expected["quality"], rel=10 * tolerance)
        assert found["gradients"].keys() == expected["gradients"].keys()
        for name, wanted in expected["gradients"].items():
            assert (found["gradients"][name] - wanted).norm() <= 10 * tolerance * wanted.norm(), name
        torch.testing.assert_close(found["dense"], ranks[0][case]["dense"], rtol=0, atol=0)
        torch.testing.assert_close(found["dense"], expected["dense"], rtol=10 * tolerance, atol=tolerance / 10)
    for table in expected["values"].keys() & {"item", "action", "artist"}:
        values = expected["values"][table]
        held = {key: value for rank in ranks for key, value in rank[case]["values"][table].items()}
        assert held.keys() == values.keys()
        np.testing.assert_allclose([held[key] for key in values], list(values.values()), atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("case", ON_TWO)
def test_two_ranks_train_like_one(two, case):
    assert_trains_like(two, case, alone())
    assert two[0][case]["held"] == alone()["held"] // (2 if "tensor_parallel" in ON_TWO[case][0] else 1)


@pytest.mark.slow
@pytest.mark.parametrize("case", DLRMV4)
def test_dlrmv4_on_two_ranks_trains_like_the_plain_model_on_one(two, case):
    assert_trains_like(two, ("dlrmv4", case), train_dlrmv4(settings=NO_SAVINGS, divisor=DLRMV4[case][2]))


@pytest.mark.slow
def test_the_warm_up_covers_the_rows_of_a_whole_tensor_group(two):
    for (fewest, most), seen in (rank["product rows"] for rank in two):
        assert fewest < min(seen) <= max(seen) < most < 2 * max(seen)


@pytest.mark.slow
def test_the_meshs_groups_time_out_30_seconds_after_recbench(two):
    assert two[0]["tensor"]["timeouts"] == two[0]["context-1x2"]["timeouts"] == {30 * 60 + 30}


@pytest.mark.slow
@pytest.mark.parametrize("case", ON_FOUR)
def test_four_ranks_train_like_one(four, case):
    assert_trains_like(four, case, alone())


@pytest.mark.slow
@pytest.mark.parametrize("case", UNEVEN)
def test_unequal_and_empty_batches_train_like_one_rank(two, case):
    assert_trains_like(two, (case, "uneven"), alone(odd=True))


@pytest.mark.slow
@pytest.mark.parametrize(("case", "group_size"), [("balance", 1), ("data-tensor-balance", 2)])
def test_the_logged_imbalances_are_those_of_the_batches_trained(four, case, group_size):
    def imbalance(case):
        flops = np.array([rank[case]["rows"]["flops"] for rank in four]).reshape(-1, group_size, 12).sum(axis=1)
        return flops.max(axis=0) / flops.mean(axis=0)

    for rank in four:
        rows = rank[case]["rows"]
        assert rows["samples"].tolist() == [3] * 12
        np.testing.assert_allclose(rows["imbalance_before"], imbalance("context-1x4"), rtol=1e-5)
        np.testing.assert_allclose(rows["imbalance_after"], imbalance(case), rtol=1e-5)
        assert rows["imbalance_after"].mean() - 1 < (rows["imbalance_before"].mean() - 1) / 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tensor", "context"])
def test_retrieval_keeps_its_negatives_and_each_rank_has_its_own_dropout(two, name):
    for rank in two:
        assert rank["retrieval", name] == pytest.approx(rank["retrieval", "data"], rel=1e-4)
    first, second = (rank["dropout", name] for rank in two)
    trained = first.any(dim=1) & second.any(dim=1)  # The masks are read from gradients, which some tokens lack.
    assert (first == second)[trained].float().mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.slow
def test_a_checkpoint_of_split_weights_continues_with_them_split_or_whole(two, folder):
    expected = mean_losses(two, "adam")[3:]
    assert mean_losses(two, "resumed") == pytest.approx(expected, rel=1e-4)
    assert train(rule="adam", ckpt_path=folder / "split/step=3.ckpt")["losses"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
@pytest.mark.gpu(optional=True)
def test_both_ops_split_by_heads_match_one_rank_under_every_recompute(folder):
    for rank in launch("split_layers", 2, folder, gpu=torch.cuda.is_available(), script=parallel_jobs.__file__):
        assert len(rank) == 4
        for case, (errors, recomputed) in rank.items():
            assert max(errors.values()) < 5e-5, (case, errors)
            assert [max(each.values()) for each in recomputed] == [0, 0], case


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["PlainHSTUBlocks", "PlainSoftmaxBlocks"])
def test_every_split_of_the_ring_matches_one_rank(four, kernel):
    for rank, pair in itertools.product(four, itertools.product(SPLITS, repeat=2)):
        assert rank[kernel, *pair] < 1e-5, pair
    for rank, setting in itertools.product(four, ("output_dtype", "gradient_dtype")):
        assert 1e-4 < rank[kernel, setting] < 1e-2


@pytest.mark.gpu
def test_two_ranks_that_share_a_gpu_train_like_one_cpu(sharing):
    for case in ON_TWO:
        assert_trains_like(sharing, case, alone(), 1e-3)
    for case in ("sequence-balance", "tensor", "context-1x2"):
        assert mean_losses(sharing, (case, "bf16")) == pytest.approx(alone()["losses"], rel=2e-2)
    for rank, key in itertools.product(sharing, itertools.product(("TritonHSTU", "FlashSoftmax"), ("1x2", "2x1"))):
        assert rank[f"{key[0]}Blocks", key[1]] < 8e-3, key


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["balance-prefetch", "tensor-balance", "context-2x1-balance"])
def test_no_sync_is_added_to_torchrecs_own_and_batches_stay_pinned(sharing, case):
    for rank in sharing:
        (places, pinned), (plain_places, _) = rank[case, "syncs"], rank["plain", "syncs"]
        assert places == plain_places
        assert places
        # Routing reads the sizes of its exchange, which TorchRec then need not.
        assert all("/torchrec/" in file or file.endswith("routing.py") for file in places), set(places)
        assert pinned
        assert all(pinned)
