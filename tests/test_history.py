"""Finding steps and drifts in a series, and `recbench history` over real stores and repositories."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up import HOSTILE, Shelf, at, commits, git, rows
from scipy.signal import lfilter

from recbench.analysis.shifts import Move, _Fit, find_shifts
from recbench.cli import history
from recbench.cli.main import build_parser
from recbench.errors import UsageError
from recbench.tracking.location import tracking_uri
from recbench.tracking.spool import Spool
from recbench.tracking.uploader import sync

INDEX = np.arange(200)
NOISES = {
    "normal": lambda rng: rng.normal(size=200),
    "heavy": lambda rng: rng.standard_t(3, 200) / 3**0.5,
    "lingering": lambda rng: lfilter([0.8], [1, -0.6], rng.normal(size=300))[100:],
}


def moves_in(planted, trials, noise="normal"):
    series = (planted * np.exp(0.02 * NOISES[noise](np.random.default_rng(seed))) for seed in range(trials))
    return [[shift.move for shift in find_shifts(values).shifts] for values in series]


def test_a_shift_of_five_percent_is_placed_within_three_commits():
    found = moves_in(1 + 0.05 * (INDEX >= 130), 60)
    assert np.mean([len(moves) == 1 and moves[0].is_step and abs(moves[0].end - 130) <= 3 for moves in found]) >= 0.9


@pytest.mark.parametrize("noise", NOISES)
def test_a_flat_history_seldom_raises_an_alarm(noise):
    assert np.mean(list(map(bool, moves_in(1, 100, noise)))) <= 0.05


@pytest.mark.parametrize(
    ("planted", "kinds"),
    [
        (1.1 ** (INDEX / 200), [False]),
        (1 + 0.2 * np.clip((INDEX - 60) / 80, 0, 1), [False]),
        (1.15 ** (INDEX / 200) * np.where(INDEX < 120, 1, 0.85), [False, True]),
        (1.1 ** (INDEX // 50), [True] * 3),
        (np.where(abs(INDEX - 100) < 4, 1.2, 1), [True] * 2),
    ],
    ids=["drift", "drift for a while", "drift and step", "stairs", "reverted"],
)
def test_steps_and_drifts_are_told_apart(planted, kinds):
    assert sum([move.is_step for move in moves] == kinds for moves in moves_in(planted, 10)) >= 9


def test_values_without_noise_or_with_zeros_have_their_exact_steps():
    assert not find_shifts([0] * 6).shifts
    assert not find_shifts([2.0] * 10 + [2.0001] * 10).shifts
    for before, after in ((2.0, 2.1), (0, 3), (-1, 1)):
        (shift,) = find_shifts([before] * 4 + [after] * 4).shifts
        assert (shift.move, shift.places) == ((3, 4), (4, 4))
        assert (shift.before, shift.after) == pytest.approx((before, after), abs=1e-6)


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(1, 12), st.sampled_from([0, -1, 1e-6, 1, 1.01, 3, 1e12])), min_size=6, max_size=12)
)
def test_any_series_gives_ordered_shifts_and_finite_levels(stretches):
    values = [value for length, value in stretches for _ in range(length)]
    fit = find_shifts(values)
    assert len(fit.levels) == len(values)
    assert np.isfinite([*fit.levels, fit.noise]).all()
    assert [shift.move for shift in fit.shifts] == sorted({shift.move for shift in fit.shifts})
    for shift in fit.shifts:
        assert 0 < shift.places[0] <= shift.move.end <= shift.places[1] < len(values)
        assert shift.interval[0] <= shift.after <= shift.interval[1]


def test_a_noisy_spell_is_no_change():
    spread = np.where(abs(INDEX - 100) < 25, 0.06, 0.015)
    assert sum(bool(find_shifts(np.random.default_rng(seed).lognormal(0, spread)).shifts) for seed in range(40)) <= 2


def test_each_of_very_many_steps_is_found():
    values = np.repeat(np.cumprod(np.random.default_rng(0).choice([0.95, 1.05], 40)), 8)
    assert [shift.move.end for shift in find_shifts(values).shifts] == list(range(8, 320, 8))


def test_the_running_sums_give_what_least_squares_gives():
    series, correlation = np.random.default_rng(0).normal(size=40), 0.6
    known, tried = [Move(4, 5), Move(10, 30)], np.array([(0, 1), (20, 21), (38, 39), (0, 39), (7, 19)])
    whitening = np.eye(40) - correlation * np.eye(40, k=-1)
    whitening[0, 0] = (1 - correlation**2) ** 0.5

    def squares(moves):
        design = np.column_stack([np.ones(40), *(np.interp(np.arange(40), move, [0, 1]) for move in moves)])
        return np.linalg.lstsq(whitening @ design, whitening @ series, rcond=None)[1][0]

    plain = [squares(known) - squares([*known, move]) for move in tried]
    assert _Fit(series, np.ones(40), known).gains(*tried.T, correlation) == pytest.approx(plain)


def measure(shelf, commit, ms, name="base", metrics=None, frame=None, params=None, status="FINISHED", **tags):
    metrics = {"step_ms.mean": ms * np.random.default_rng(shelf.count).lognormal(0, 0.005)} | (metrics or {})
    return shelf.add(
        name, frame, status, at(commit, **{"hardware__gpu": "H100"} | tags) if commit else {}, params, metrics
    )


def printed(capsys, *arguments):
    assert history.main(build_parser().parse_args(["history", *map(str, arguments)])) == 0
    return capsys.readouterr()


def found(capsys, *arguments):
    result = json.loads(printed(capsys, *arguments, "--json").out, parse_constant=pytest.fail)
    return result | {"commits": [point["commit"] for point in result["points"]]}


def test_a_change_is_named_with_its_range_whatever_the_order_of_the_runs(capsys, tmp_path):
    shelf, line = Shelf(), commits(16)
    measured = line[:6] + line[9:]
    for n in np.random.default_rng(0).permutation(len(measured)):
        is_after, against = n >= 6, {"recbench__against": measured[n]} if n % 2 else {}
        measure(shelf, measured[n], 12 if is_after else 10, versions__torch="2.14" if is_after else "2.13", **against)
    repeats = [measure(shelf, line[0], ms) for ms in (10, 30)]
    result = found(capsys, "study/base")
    assert (result["commits"], result["order"], result["drifts"]) == (measured, "git", [])
    assert result["points"][0]["runs"][1:] == repeats
    assert result["points"][0]["value"] == pytest.approx(10, rel=0.02)
    (change,) = result["changes"]
    assert (change["commit"], change["previous"], change["commits"]) == (line[9], line[5], 4)
    assert change["interval"][0] < change["ratio"] == pytest.approx(1.2, rel=0.01)
    words = printed(capsys, "base").out
    assert f"slower, at {line[9][:7]}" in words
    assert f"any of the 4 commits in {line[5][:7]}..{line[9][:7]}" in words
    assert "These changed too: versions.torch (2.13 to 2.14)." in words
    assert words.count("•") == len(measured)
    assert found(capsys, "study/base@HEAD~10")["commits"] == line[:6]

    shutil.move(".git", "elsewhere.git")
    by_time = found(capsys, "study/base")
    assert by_time["order"] == "time"
    assert by_time["commits"] != measured
    assert "in no git repository. So the commits are in the order of their first runs" in by_time["warnings"][0]
    assert found(capsys, f"base@{by_time['commits'][3][:8]}")["commits"] == by_time["commits"][:4]
    assert found(capsys, "study/base", "--repo", "elsewhere.git")["commits"] == measured
    with pytest.raises(UsageError, match="--repo must name a git repository"):
        found(capsys, "study/base", "--repo", tmp_path)
    git("clone", "--quiet", "--depth=1", (tmp_path / "elsewhere.git").as_uri(), "shallow")
    assert "has 1 of the 13 commits" in found(capsys, "study/base", "--repo", "shallow")["warnings"][0]


def test_what_does_not_belong_is_left_out_and_counted(capsys):
    shelf, line = Shelf(), commits(8)
    (branch,) = commits(1, "topic", [line[3]])
    params, usual = {"data.items": "100", "model.dim": "8"}, {"samples.mean": 64}

    def add(commit, ms=30, **changes):
        settings = {"metrics": usual, "frame": rows(steps=2), "recbench__size": "small"} | changes
        own = {
            "data.path": f"/checkout{shelf.count}/log.csv",
            "out": f"run{shelf.count}",
            "data.seed": str(shelf.count),
        }
        measure(shelf, commit, ms, **settings | {"params": params | own | changes.get("params", {})})

    for commit in line[:-1]:
        add(commit, 10)
    add(line[2], 10, params={"data.new_option": "0"})
    add(line[3], 10, params={"data.path": "data/log.csv"})
    two_ranks = rows(steps=2).merge(rows(steps=2, rank=1), how="outer")
    strangers = {
        "they failed": (line[1], {"status": "FAILED"}),
        "they have not finished": (line[1], {"status": "RUNNING"}),
        "they diverged": (line[1], {"frame": None, "recbench__diverged_at_step": "3"}),
        "outside a git checkout": (None, {}),
        "uncommitted changes": (line[2], {"dirty": True}),
        "the repository lacks their commit": ("f" * 40, {}),
        "on another branch than HEAD": (branch, {}),
        "size differs (large and small)": (line[3], {"recbench__size": "large"}),
        "(128 and 64 samples a step)": (line[4], {"metrics": {"samples.mean": 128}}),
        "(data.items is 900 and 100)": (line[5], {"params": {"data.items": "900"}}),
        "(2 and 1 ranks)": (line[5], {"frame": two_ranks}),
        "(gpu: A100 and H100)": (line[7], {"hardware__gpu": "A100"}),
    }
    for commit, changes in strangers.values():
        add(commit, **changes)
    add(line[6], params={"model.dim": "64"})
    result = found(capsys, "study/base")
    assert (result["commits"], result["changes"]) == (line[:-1], [])
    assert max(point["value"] for point in result["points"]) < 10.3
    counts = {
        words: [each["runs"] for each in result["left_out"] if words in each["reason"]]
        for words in [*strangers, "config"]
    }
    assert counts == {words: [1] for words in strangers} | {"config": [2]}
    assert result["warnings"][0].endswith(f"recbench history study/base@{line[7][:7]}")
    assert found(capsys, f"study/base@{line[7][:7]}")["commits"] == line[7:]
    assert "Left out: 1 run(s), as they failed." in printed(capsys, "study/base").out


def test_two_branches_that_were_merged_are_not_interleaved(capsys):
    shelf, trunk = Shelf(), commits(5)
    side = commits(2, "topic", [trunk[0]])
    merged = commits(3, "main", [trunk[-1], side[-1]])
    for commit in [*trunk, *side, *merged]:
        measure(shelf, commit, 10 if commit in trunk else 8)
    result = found(capsys, "study/base")
    assert result["commits"] == trunk + merged
    assert [(each["commit"], each["commits"], each["verdict"]) for each in result["changes"]] == [
        (merged[0], 3, "faster")
    ]


def test_an_outlier_is_no_change_and_the_last_commit_is_too_early_to_judge(capsys):
    shelf, line = Shelf(), commits(12)
    for n, commit in enumerate(line):
        own = {"samples_per_s": 100 if n < 6 else 80, "malloc_retries.mean": 2 * (n >= 6), "knob": 1.05**n}
        measure(shelf, commit, 30 if n in (4, 11) else 10, metrics=own, frame=rows(10 if n < 6 else 20, 20))
    result = found(capsys, "study/base")
    assert not result["changes"]
    assert [point["commit"] for point in result["points"] if point["outlier"]] == [line[4], line[11]]
    words = printed(capsys, "study/base").out
    assert re.search(f"too early to tell why: {line[11][:7]}.*\nFar off, but not for long.*{line[4][:7]}", words)
    for metric, ratio, verdict in (
        ("samples_per_s", 0.8, "slower"),
        ("malloc_retries", None, "worse"),
        ("step_ms.p99", 2, "slower"),
    ):
        (change,) = found(capsys, "study/base", "--metric", metric)["changes"]
        assert (change["commit"], change["ratio"], change["verdict"]) == (
            line[6],
            ratio and pytest.approx(ratio, rel=0.001),
            verdict,
        )
    assert "+2, worse, at" in printed(capsys, "study/base", "--metric=malloc_retries").out
    assert (
        f"higher, in a drift from {line[0][:7]} to {line[11][:7]}" in printed(capsys, "study/base", "--metric=knob").out
    )
    with pytest.raises(UsageError, match="Did you mean 'step_ms'"):
        printed(capsys, "study/base", "--metric=stepms")


def test_too_few_commits_get_no_verdict_and_none_get_an_error(capsys):
    shelf, line = Shelf(), commits(2)
    for commit, ms in zip(line, (10, 20), strict=True):
        shelf.add("base", rows(ms), tags=at(commit))
    result = found(capsys, "study/base")
    assert (result["judged"], result["changes"]) == (False, [])
    assert [point["value"] for point in result["points"]] == pytest.approx([10, 20], rel=0.02)
    advice = f"recbench compare study/base@{line[0][:7]} study/base@{line[1][:7]}"
    assert advice in printed(capsys, "study/base", "--html=two.html").out
    assert Path("two.html").read_text().count("<circle") == 2
    for typed, message in {
        "study": "is an experiment",
        "study/bass": "The nearest are",
        "base@nope": "no such commit",
    }.items():
        with pytest.raises(UsageError, match=message):
            printed(capsys, typed)


def test_a_run_of_the_first_release_is_a_point_if_it_has_a_commit(capsys):
    (commit,) = commits(1)
    for tags in ({}, at(commit)):
        folder = Path(shutil.copytree(ROOT / "tests/samples/v1/spool", Spool.new(tracking_uri()).path))
        record = json.loads((folder / "run.json").read_text())
        ended = {"status": "FINISHED", "end_time": record["start_time"] + 1, "tags": record["tags"] | tags}
        (folder / "run.json").write_text(json.dumps(record | ended))
        assert [result for result, _ in sync(tracking_uri())] == ["uploaded"]
        if not tags:
            with pytest.raises(UsageError, match=r"No run of sample/dlrm(?s:.*)1 run\(s\), .* no commit"):
                printed(capsys, "sample/dlrm")
    assert found(capsys, "sample/dlrm")["commits"] == [commit]


def test_only_the_search_for_changes_needs_ruptures(monkeypatch):
    monkeypatch.setitem(sys.modules, "ruptures", None)
    with pytest.raises(UsageError, match="ruptures is not installed, and `recbench history` needs it"):
        find_shifts([1.0] * 6)


@pytest.mark.slow
@pytest.mark.skipif(not (os.environ.get("CHROMIUM") or shutil.which("chromium")), reason="needs chromium")
def test_the_page_fits_a_phone_and_keeps_names_as_text(capsys):
    from playwright.sync_api import sync_playwright

    shelf, line = Shelf(), commits(8)
    for n, commit in enumerate(line):
        measure(shelf, commit, 12_000 if n < 4 else 15_000, HOSTILE, versions__torch=HOSTILE * (n < 4))
    assert "\x1b" not in printed(capsys, f"study/{HOSTILE}", "--html=out/history.html").out
    with sync_playwright() as playwright:
        browser = os.environ.get("CHROMIUM") or shutil.which("chromium")
        page = playwright.chromium.launch(executable_path=browser, args=["--disable-background-networking"]).new_page()
        page.set_content(Path("out/history.html").read_text())
        assert "<img src=x" in page.locator("h1").inner_text()
        assert f"slower, at {line[4][:7]}" in page.locator(".change h3").inner_text()
        for width in (1280, 390):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            boxes = page.locator("svg text").evaluate_all(
                "all => all.map(each => each.getBoundingClientRect().toJSON())"
            )
            assert len(boxes) > 8
            assert all(box["left"] >= 0 and box["right"] <= width and box["height"] >= 12 for box in boxes)
