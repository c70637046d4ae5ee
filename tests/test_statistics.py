"""Intervals and verdicts, against scipy's tests and in simulation, and the files that statistics are drawn from."""

import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from recbench.analysis.runsets import unsettled_steps
from recbench.analysis.splits import read_profile
from recbench.analysis.statistics import estimate
from recbench.errors import UsageError
from recbench.micro.selfcheck import calibration
from recbench.tracking import intervals

either = pytest.mark.parametrize("paired", [True, False])
times = st.lists(st.floats(0.1, 1000), min_size=4, max_size=4)
spans = st.lists(st.tuples(st.integers(0, 30), st.integers(1, 6)), max_size=6)


@pytest.mark.parametrize("comparisons", [1, 4])
def test_a_paired_interval_is_scipys(comparisons):
    before, after = np.random.default_rng(0).lognormal(2, 0.1, (2, 6))
    expected = stats.ttest_rel(np.log(after), np.log(before)).confidence_interval(1 - 0.05 / comparisons)
    assert estimate(before, after, True, comparisons=comparisons).interval == pytest.approx(np.exp(expected))


def test_an_unpaired_interval_holds_welchs():
    before, after = [10, 11, 10.5, 10.2, 10.1], [12, 14, 13]
    low, high = stats.ttest_ind(after, before, equal_var=False).confidence_interval()
    ours = estimate(before, after, False, is_ratio=False).interval
    assert ours[0] < low < high < ours[1]
    error = np.hypot(stats.sem(before), stats.sem(after))
    assert ours == pytest.approx(stats.t.interval(0.95, 2, np.mean(after) - np.mean(before), error))


@given(times, times, st.booleans())
def test_swapping_the_sides_inverts_the_interval(before, after, paired):
    low, high = estimate(before, after, paired).interval
    assert estimate(after, before, paired).interval == pytest.approx((1 / high, 1 / low))


def test_pairing_sees_through_a_drift():
    before = np.array([10, 14, 20, 27, 35])
    after = before * [1.2, 1.21, 1.19, 1.2, 1.2]
    assert estimate(before, after, paired=True).side(0.05) == "above"
    assert estimate(before, after, paired=False).side(0.05) is None


@either
def test_five_repeats_catch_ten_percent_and_call_equal_runs_the_same(paired):
    assert calibration.simulate(0.1, 0.01, 5, paired, 200)["slower"] >= 190
    assert calibration.simulate(-0.1, 0.01, 5, paired, 50)["faster"] >= 48
    assert calibration.simulate(0, 0.01, 5, paired, 200)["same"] >= 190


def test_the_repeats_that_are_asked_for_do_decide():
    rng = np.random.default_rng(0)
    first = estimate([10, 10, 10], 11 * np.exp([-0.05, 0, 0.05]), True)
    needed = first.repeats_to_decide(0.05)
    assert first.side(0.05) is None

    def decided(repeats):
        draws = 11 * rng.lognormal(0, 0.05, (400, repeats))
        return np.mean([estimate([10] * repeats, draw, True).side(0.05) == "above" for draw in draws])

    assert decided(needed // 2) < 0.7 < decided(needed) < 0.92
    assert estimate([10, 10, 10], [10.4, 10.5, 10.6], True).repeats_to_decide(0.05) is None


@either
def test_identical_runs_on_a_drifting_machine_raise_few_alarms(paired):
    rng = np.random.default_rng(0)
    load = np.exp(rng.normal(0, 0.01, 40 * 100).cumsum()).reshape(40, 100)
    stalls = 1 + 5 * (rng.random((40, 100)) < 0.01)
    runs = [calibration.run_of(each, at) for at, each in enumerate(load * stalls * rng.lognormal(2, 0.1, (40, 1)))]
    assert max(calibration.false_alarms(runs, 5, paired, 150)) <= 0.05


@pytest.mark.parametrize(
    ("text", "message"),
    [("run;step_ms\n0;1", "first line has"), ("run,step_ms\n0,", "positive step_ms"), ("Run, wall_ms\n0,1", "4 runs")],
)
def test_a_bad_recording_is_refused(text, message):
    Path("noise.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        calibration.read_recording(Path("noise.csv"))


@either
@pytest.mark.skipif("RECBENCH_NOISE_CSV" not in os.environ, reason="needs a recording of identical runs")
def test_a_recording_of_identical_runs_raises_few_alarms(paired):
    runs = calibration.read_recording(Path(os.environ["RECBENCH_NOISE_CSV"]))
    assert max(calibration.false_alarms(runs, 5, paired, 500)) <= 0.05


@pytest.mark.parametrize(
    ("extra", "flagged"),
    [
        (lambda step: 0 * step, range(1)),
        (lambda step: 20 * np.exp(-step / 15), range(20, 60)),
        (lambda step: 500 * (step == 5), range(1, 2)),
        (lambda step: 500 * (step == 25), range(1)),
        (lambda step: 100 * (step % 20 == 5), range(1)),
    ],
    ids=["steady", "slow to settle", "one step short", "a stall", "regular stalls"],
)
def test_only_a_slow_start_is_flagged(extra, flagged):
    steps = np.random.default_rng(0).lognormal(np.log(10), 0.05, 200) + extra(np.arange(200))
    assert unsettled_steps(calibration.run_of(steps, 0)) in flagged


@given(spans, spans)
def test_intervals_behave_like_sets(first, second):
    arrays = [np.array([(at, at + size) for at, size in each], float).reshape(-1, 2) for each in (first, second)]
    sets = [{moment for at, size in each for moment in range(at, at + size)} for each in (first, second)]
    assert intervals.length(arrays[0]) == len(sets[0])
    assert intervals.length(intervals.intersection(*arrays)) == len(sets[0] & sets[1])
    assert intervals.length(intervals.intersection(arrays[0], intervals.gaps(arrays[1]))) == len(sets[0] - sets[1])
    expected = [len(set(range(at, at + size)) & sets[1]) for at, size in first]
    assert intervals.covered(*arrays).tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    "content",
    [
        b"a,b,fwd_kv_comm_ms\n1,4,10\n",
        b'\xef\xbb\xbfA, B ,fwd_kv_comm_ms,note\r\n\r\n1,4, 1e1,"one, two"\r\n,,,\r\n',
        b"Hops of a ring,,\n,,\na,b,fwd_kv_comm_ms\n1,4,10",
        b"a;b;fwd_kv_comm_ms\n1;4;10\n",
        b"a\tb\tfwd_kv_comm_ms\n1\t4\t10\n",
        b"b,a,fwd_kv_comm_ms,fwd_q_comm_ms\n4,1,10",
    ],
)
def test_a_ring_profile_is_read_as_programs_and_spreadsheets_write_it(content):
    Path("hops.csv").write_bytes(content)
    assert read_profile(Path("hops.csv")) == {(1, 4): {"fwd_kv_comm_ms": 10}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "Cannot read"),
        ("a,b\n1,4".encode("utf-16"), "as a CSV file in UTF-8"),
        (b"1,4,10", "needs a header"),
        (b"a,b,fwd_kv_comm_ms,fwd_kv_comm_ms\n1,4,10,20", "each once"),
        (b"a,b,fwd_kv_comm_ms\n1,4,10,5", "Expected 3 fields in line 2, saw 4"),
        (b'a,b,fwd_kv_comm_ms\n\n1,4,"10,5"', "line 3: .*'10,5'"),
    ],
)
def test_a_ring_profile_in_another_form_is_refused_with_the_cause(content, message):
    Path("hops.csv").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read_profile(Path("hops.csv"))
