"""What a rank sends of its sequences' ids, and how evenly that loads the ranks."""

from collections import Counter
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recbench.data import keyed_ids
from recbench.embeddings.routing import RowOwnership, route_bags, route_sequences, select_features
from recbench.planning.forecast import build_unchecked
from recbench.runner import experiment
from recbench.runner.config import as_file

IDS = st.lists(st.integers(0, 6) | st.integers(-(2**63), 2**63 - 1), max_size=30)


def check_routing(features, ranks, device):
    owner_of = partial(RowOwnership(range(ranks)).owner_of, dynamic=True)
    keyed = keyed_ids({f"f{at}": (np.array([len(ids)]), np.array(ids, np.int64)) for at, ids in enumerate(features)})
    routed, places = route_sequences(keyed.to(torch.device(device)), owner_of, ranks)
    assert routed.values()[places].tolist() == keyed.values().tolist()
    assert routed.lengths().tolist() == routed.length_per_key()

    parts = zip(*(each.split(routed.length_per_key()) for each in (routed.values(), routed.weights())), strict=True)
    sent = [list(zip(ids.tolist(), counts.tolist(), strict=True)) for ids, counts in parts]
    assert sent == [
        [(id_, count) for id_, count in Counter(ids).items() if owner_of(torch.tensor(id_)) == rank]
        for rank in range(ranks)
        for ids in features
    ]


@given(st.lists(IDS, min_size=1, max_size=3), st.integers(1, 5))
def test_each_distinct_id_goes_once_to_its_owner_with_its_count(features, ranks):
    check_routing(features, ranks, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [[0], [0, 5, 0], [3000, 1, 700]])
def test_a_gpu_routes_alike(sizes):
    check_routing([np.random.default_rng(size).zipf(1.3, size).tolist() for size in sizes], 3, "cuda")


@pytest.mark.parametrize("variant", ["base", "fixed-length"])
def test_the_hottest_of_128_ranks_gets_little_more_than_the_mean_of_hstus_ids(variant):
    here = {"trainer": {"accelerator": "cpu", "devices": 1}}
    with as_file(experiment.load(experiment.find("hstu")).config(variant, "full", [here])) as file:
        data = build_unchecked(file)[0].data
    owner_of, received = partial(RowOwnership(range(128)).owner_of, dynamic=True), Counter()
    for rank in range(128):
        data.trainer = SimpleNamespace(global_rank=rank, world_size=128)
        ids = select_features(data.batch("train", 0, 0).ids, ["item", "user"])
        for route in (route_sequences, route_bags):
            received[route] = received[route] + route(ids, owner_of, 128)[0].lengths().view(128, -1).sum(dim=1)
    distinct, every_repeat = (float(each.max() / each.double().mean()) for each in received.values())
    print(f"{variant}: the hottest rank gets {distinct:.3f} times the mean, and {every_repeat:.2f} with every repeat")
    assert distinct <= 1.15
    assert every_repeat > 7
