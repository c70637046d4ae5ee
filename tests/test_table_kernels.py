"""The Triton kernels of tables against the plain ones: on a GPU, and smaller in Triton's interpreter."""

import re

import numpy as np
import pytest
import torch
from helpers import ROOT
from stores import EXTREMES, Reports, make_store, request
from triton_tools import compile_for_an_h100, quick_interpreter  # noqa: F401

from recbench.embeddings import Frequency, TimeToLive
from recbench.embeddings.placements import Cached
from recbench.errors import UsageError
from recbench.kernels.tables import plain_kernels, triton_kernels
from recbench.records import recording_to

pytestmark = pytest.mark.usefixtures("quick_interpreter")


@pytest.fixture
def triton_device(device):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("the interpreter is off beside a GPU")
    return device


def skewed(rng, count, span):
    return (span * rng.random(count) ** 4).astype(np.int64)


def test_deduplication(triton_device):
    rng, scale = np.random.default_rng(0), 400 if triton_device == "cuda" else 1
    ids = [skewed(rng, 1100 * scale, 900 * scale) << 40, [], EXTREMES * 3, rng.integers(-(2**63), 2**63, 300 * scale)]
    plain, fast = (make_store(device, "abcd", rows=1) for device in ("cpu", triton_device))
    expected, actual = (
        kernels.deduplicate(*request(store, ids)[:2])
        for store, kernels in [(plain, plain_kernels()), (fast, triton_kernels())]
    )
    for name in ("ids", "sightings", "inverse"):
        assert torch.equal(getattr(actual, name).cpu(), getattr(expected, name))
    assert torch.equal(expected.ids[expected.inverse], request(plain, ids).ids)


CASES = {
    "roomy": ({"rows": 3000}, "plain"),
    "tight": ({"rows": 130, "optimizer": "adam", "dim": 12}, "sequence"),
    "frequency": ({"rows": 200, "eviction": Frequency(half_life=1), "optimizer": "sgd"}, "weighted"),
    "expiry": ({"rows": 200, "eviction": TimeToLive(2), "admit_after": 2, "dtype": "fp16", "dim": 4}, "sequence"),
    "frequency and expiry": ({"rows": 200, "eviction": Frequency(ttl=2)}, "sequence"),
    "host": ({"rows": 200, "placement": "host", "optimizer": "adam", "dtype": "fp16"}, "weighted"),
    "cached": ({"rows": 200, "placement": "cached", "cache_rows": 130, "dim": 20, "optimizer": "adagrad"}, "plain"),
    "static": ({"rows": 1000, "dynamic": False, "placement": "cached", "cache_rows": 130}, "sequence"),
}


def compare_streams(device, settings, kind, count, steps, batches_per_step=1):
    """Both kinds of kernel choose the same rows and count the same, so only the sums' rounding differs."""
    rng, span = np.random.default_rng(1), 12 * count
    plain, fast = stores = make_store(**settings), make_store(device, kernels=triton_kernels(), **settings)
    for step in range(steps):
        sizes = [count, 0 if step == 2 else count // 3]
        ids = [np.concatenate([skewed(rng, size, span), np.full(2 * size, 7)]) for size in sizes]
        ids = [rng.permutation(own) for own in ids]
        lengths = (
            None if kind == "sequence" else [rng.multinomial(len(own), [0, *[8 / count] * (count // 8)]) for own in ids]
        )
        weights = rng.random(3 * sum(sizes), dtype=np.float32) if kind == "weighted" else None
        results = []
        for store in stores:
            asked = request(store, ids, lengths, weights)
            seen = store.evaluate(asked)
            last = (step + 1) % batches_per_step == 0
            if batches_per_step > 1:
                store.accumulate(last)
            if step % 2:
                store.prefetch(asked)
            with recording_to(reports := Reports()):
                values = store.train(asked)
            # Positive, so that no sum cancels to a rounding error, which the adaptive rules would magnify.
            values.backward(torch.rand(values.shape, generator=torch.Generator().manual_seed(step)).to(store.device))
            if batches_per_step > 1 and last:
                store.apply_accumulated(torch.tensor(0.5, device=store.device))
            results.append((seen.cpu(), values.detach().cpu(), reports.row))
        tolerance = 2e-2 if settings.get("dtype") else 1e-3
        torch.testing.assert_close(results[1][:2], results[0][:2], rtol=tolerance, atol=tolerance / 10)
        assert results[1][2] == results[0][2]
    maps = [(plain.directory.id_map, fast.directory.id_map)] if plain.spec.table.dynamic else []
    maps += [(plain.placement.index, fast.placement.index)] if isinstance(plain.placement, Cached) else []
    for expected, actual in maps:
        for table in range(2):
            torch.testing.assert_close(actual.entries(table), expected.entries(table), check_device=False)
    fast.synchronize()
    return results[0][2]


@pytest.mark.parametrize("case", CASES)
def test_a_stream_of_batches(case, triton_device):
    (settings, kind), scale = CASES[case], 256 if triton_device == "cuda" else 1
    settings = {name: value * scale if name.endswith("rows") else value for name, value in settings.items()}
    last = compare_streams(triton_device, settings, kind, 80 * scale, steps=6)
    assert last.get("evictions") or last.get("cache_misses") or case == "roomy"


@pytest.mark.parametrize("case", ["frequency", "host", "static"])
def test_a_stream_of_accumulated_batches(case, triton_device):
    (settings, kind), scale = CASES[case], 256 if triton_device == "cuda" else 1
    settings = {name: value * scale if name.endswith("rows") else value for name, value in settings.items()}
    compare_streams(triton_device, settings, kind, 40 * scale, steps=5, batches_per_step=2)


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "optimizer"), [(128, "adam"), (512, "rowwise_adagrad"), (2048, "adam")])
def test_wide_rows(dim, optimizer):
    settings = {"rows": 3000, "placement": "cached", "cache_rows": 2000, "dim": dim, "optimizer": optimizer}
    compare_streams("cuda", settings, "weighted", 1024, steps=6)


def check_exact_fit(store):
    for first in (0, 1, 50, 1000, 1099):
        values = store.train(request(store, [range(first, first + 100)]))
        assert values.unique(dim=0).shape == (100, 8)
        store.synchronize()
    with pytest.raises(UsageError, match=r"101 distinct rows of table 'a'.*in 100.*Raise model.tables.t.rows"):  # noqa: PT012
        store.train(request(store, [range(101)]))
        store.synchronize()


def test_a_batch_fits_if_and_only_if_its_ids_do(triton_device):
    check_exact_fit(make_store("cpu", "a", rows=100))
    check_exact_fit(make_store(triton_device, "a", rows=100, kernels=triton_kernels()))


@pytest.mark.slow
def test_the_kernels_compile_for_an_h100():
    sources = "".join(path.read_text() for path in ROOT.glob("recbench/kernels/tables/triton_*.py"))
    assert compile_for_an_h100("tables") == set(re.findall(r"^ +(_\w+)\[", sources, re.MULTILINE))
