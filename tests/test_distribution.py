import numpy as np
import pytest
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
        ({"max": 2, "min": 3}, "max must"),
        ({"max": 2**63}, "max must"),
    ],
)
def test_impossible_distributions_are_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        Distribution(**settings)
