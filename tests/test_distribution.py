import hypothesis
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import zeta

from recbench.data import Distribution
from recbench.errors import UsageError

DRAWS = 400_000


def draw(distribution):
    values = distribution.sample(np.random.default_rng(0), DRAWS)
    assert values.dtype == np.int64
    assert distribution.min <= values.min() <= values.max() <= distribution.max
    return values


def fit(counts, probabilities):
    return stats.chisquare(counts, DRAWS * probabilities / probabilities.sum()).pvalue


def test_uniform_fits():
    assert fit(np.bincount(draw(Distribution(min=3, max=102)) - 3), np.ones(100)) > 0.001


@pytest.mark.parametrize("exponent", [0, 0.5, 1, 1.05, 1.2, 2.5])
def test_truncated_power_law_fits(exponent):
    counts = np.bincount(draw(Distribution(min=1, max=60, exponent=exponent, tail="truncate")) - 1)
    assert fit(counts, np.arange(1.0, 61) ** -exponent) > 0.001


def test_the_fit_tells_close_exponents_apart():
    counts = np.bincount(draw(Distribution(max=59, exponent=1.05, tail="truncate")))
    assert fit(counts, np.arange(1.0, 61) ** -1.07) < 1e-6


@pytest.mark.parametrize("exponent", [1.05, 1.2])
@pytest.mark.parametrize("tail", ["clamp", "truncate"])
@pytest.mark.parametrize("count", [2, 4096, 50_000_000, 2**62])
def test_long_tails_fit(exponent, tail, count):
    ranks = draw(Distribution(max=count - 1, exponent=exponent, tail=tail)) + 1
    starts = np.array([*range(1, min(count, 20)), *(4**power for power in range(3, 32) if 4**power < count // 2)])
    if tail == "clamp" or count == 2:
        starts = np.append(starts, count)
    mass_from = np.append(zeta(exponent, starts.astype(float)), 0 if tail == "clamp" else zeta(exponent, count + 1.0))
    assert fit(np.bincount(np.searchsorted(starts, ranks, side="right") - 1), -np.diff(mass_from)) > 0.001


VALUES = np.arange(3, 41)
SHIFTED = (VALUES - 2 + 7.5) ** -1.4
LOG_NORMAL = np.diff(stats.lognorm.cdf(np.arange(2.5, 41), 0.8, scale=12))


@pytest.mark.parametrize(
    ("settings", "weights", "clamped"),
    [
        ({"exponent": 1.4, "shift": 7.5, "tail": "truncate"}, SHIFTED, 0),
        ({"exponent": 1.4, "shift": 7.5, "tail": "clamp"}, SHIFTED, zeta(1.4, 39 + 7.5)),
        ({"median": 12, "sigma": 0.8, "tail": "truncate"}, LOG_NORMAL, 0),
        ({"median": 12, "sigma": 0.8, "tail": "clamp"}, LOG_NORMAL, stats.lognorm.sf(40.5, 0.8, scale=12)),
    ],
)
def test_shifted_and_log_normal_laws_fit(settings, weights, clamped):
    law, weights = Distribution(min=3, max=40, **settings), weights + clamped * (VALUES == 40)
    assert fit(np.bincount(draw(law) - 3), weights) > 0.001
    assert law.cdf(VALUES) == pytest.approx(weights.cumsum() / weights.sum())


def test_a_piecewise_law_has_its_shares_and_its_gaps():
    law = Distribution(max=1000, cumulative=[(0, 0.1), (9, 0.6), (499, 0.6)])
    below, gap, above = np.split(np.bincount(np.searchsorted([0, 9, 499], draw(law))), [2, 3])
    assert gap == 0
    assert fit(np.append(below, above), np.array([0.1, 0.5, 0.4])) > 0.001


@given(st.integers(1, 10**6), st.floats(0, 8), st.floats(0, 10**5))
def test_a_power_laws_cdf_is_that_of_its_draws(largest, exponent, shift):
    law = Distribution(largest, exponent=exponent, shift=shift, tail="truncate")
    values, counts = np.unique(law.sample(np.random.default_rng(0), 10_000), return_counts=True)
    assert np.abs(law.cdf(values) - counts.cumsum() / 10_000).max() < 0.02


def test_seeded_draws_stay_as_they_were():
    """Runs of different releases can be compared only on the same batches."""
    laws = [Distribution(2**62, 0, 1.05, "truncate"), Distribution(4096, 1, 1.2, "clamp"), Distribution(99)]
    assert [int((draw(law) % 1000).sum()) for law in laws] == [144256273, 38832527, 19799972]


@hypothesis.settings(deadline=None, max_examples=60)
@given(
    st.integers(0, 61),
    st.one_of(st.sampled_from([0, 1, 1.05]), st.floats(0, 40)),
    st.one_of(st.just(0), st.floats(0, 10**9)),
    st.booleans(),
)
def test_the_compiled_sampler_draws_the_very_same_values(bits, exponent, shift, clamp):
    tail = "clamp" if clamp and exponent > 1.01 else "truncate"
    law = Distribution(3 + 2**bits, 3, exponent, tail, shift)
    found = []
    for compiled in (False, True):
        rng = np.random.default_rng(bits)
        rng.random(dtype=np.float32)  # It leaves half a word in the generator.
        found.append(np.append(law.sample(rng, 50_000, compiled), rng.integers(2**31, size=3, dtype=np.int32)))
    assert np.array_equal(*found)


def test_the_reference_lengths_have_their_published_shape():
    lengths = draw(Distribution(min=1, max=4096, exponent=1.2, tail="clamp"))
    assert lengths.mean() == pytest.approx(867.3, rel=0.01)
    assert (lengths == 4096).mean() == pytest.approx(0.169, abs=0.003)
    assert draw(Distribution(min=1, max=4096, exponent=1.2, tail="truncate")).mean() == pytest.approx(209, rel=0.02)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max": 9, "exponent": 1.2}, "tail: clamp"),
        ({"max": 9, "tail": "clamp"}, "exponent"),
        ({"max": 9, "exponent": 1.0, "tail": "clamp"}, "above 1"),
        ({"max": 9, "median": 3, "sigma": 1}, "log-normal must say"),
        ({"max": 9, "median": 3, "tail": "clamp"}, "both `median` and `sigma`"),
        ({"max": 9, "median": 1e9, "sigma": 0.01, "tail": "truncate"}, "never gets down"),
        ({"max": 9, "median": 3, "sigma": float("inf"), "tail": "clamp"}, "finite"),
        ({"max": 9, "shift": 2}, "Only a power law"),
        ({"max": 9, "exponent": 1, "cumulative": [(3, 0.5)]}, "one law"),
        ({"max": 9, "cumulative": [(3, 0.5), (4, 0.4)]}, "no less than"),
        ({"max": 9, "cumulative": [(9, 0.5)]}, "below max"),
        ({"max": 2, "min": 3}, "max must"),
        ({"max": 2**63}, "max must"),
    ],
)
def test_impossible_distributions_are_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        Distribution(**settings)
