"""`run` and `bisect` over an experiment's `command`."""

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from helpers import ROOT, artifact, recbench, stored_rows, stored_runs
from hypothesis import given
from hypothesis import strategies as st
from launching import RECBENCH, job, rows_by_rank, run_alone, wait_until, write

from recbench.errors import UsageError
from recbench.runner import experiment
from recbench.runner.command import Command
from recbench.runner.config import merge, parse_settings
from recbench.runner.resolve import Options, resolve
from recbench.runner.study import Study

SCRIPT = str(ROOT / "tests/own_loop.py")
TORCHRUN = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
slow = pytest.mark.slow


def resolved(text, *settings):
    Path("mine.yaml").write_text(text)
    loaded = experiment.load(Path("mine.yaml"))
    with Study("mine", []) as study:
        found = resolve(loaded, loaded.select(None), Options(settings=list(settings)), study)
        for variant in found.variants:
            study.check(variant)
    return found


def arguments(text, *settings):
    return {variant.name: variant.command.arguments[1:] for variant in resolved(text, *settings).variants}


def test_settings_fill_the_braces_of_every_variant_and_point_of_the_grid():
    text = """
        command: [python, "--size={size}", {model.width}, "{{size}}", 1.50]
        base: {size: 1, model: {width: 8}}
        variants:
          a: {}
          b: {extends: a, model.width: 16}
          c: {command: [python, "{size}x{size}"]}
        grid: {size: [2, 03]}
    """
    assert arguments(text) == {
        "a+size=2": ["--size=2", "8", "{size}", "1.50"],
        "a+size=03": ["--size=03", "8", "{size}", "1.50"],
        "b+size=2": ["--size=2", "16", "{size}", "1.50"],
        "b+size=03": ["--size=03", "16", "{size}", "1.50"],
        "c+size=2": ["2x2"],
        "c+size=03": ["03x03"],
    }
    assert arguments(text, "model.width=4")["b+size=2"][1] == "4"


@pytest.mark.parametrize(
    "typed", ["010", "1.10", "1e-2", "1E3", "no", "True", "12:30", "0.00001", "2024-01-02", "[1, 2]", '{"a": 1}']
)
def test_a_setting_reaches_the_script_as_it_was_typed(typed):
    text = f'command: [python, "{{x}}"]\nbase:\n  x: {typed}\n'
    assert arguments(text) == arguments(text, f"x={typed}") == {"base": [typed]}


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0")).filter(lambda text: text[:1] not in ("'", '"')))
def test_whatever_a_setting_holds_it_stays_one_argument(text):
    config = merge({"command": ["python", "--x={x}", "{y}"], "y": "y"}, *parse_settings([f"x={text}"], True))
    assert Command.of(config).arguments == ["python", f"--x={text}", "y"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('command: [python, "{sise}"]\nbase: {size: 1}', r"No setting fills \{sise\}.* Did you mean 'size'"),
        ('command: [python, "{size}"]\nbase: {size: null}', r"No setting fills \{size\}"),
        ('command: [python, "{size.__class__}"]\nbase: {size: 1}', "No setting fills"),
        ("command: [python, --size={size}]", "Put text that has braces in quotes"),
        ("command: python train.py", "command must be a list"),
        ("command: []", "command must be a list"),
        ("command: [python, [a]]", "must be text"),
        ("command: [pyhton, train.py]", "'pyhton' is not found on PATH"),
        ("command: [./train.sh]", "'./train.sh' is not found in"),
        ("command: [mine.yaml]", "is a file here, but not a program"),
        ("command: [python]\nhang_timeout: soon", "hang_timeout is a number"),
        ("base: {}\nhang_timeout: 5", "hang_timeout goes with a `command`"),
        ("command: [python]\nbase: {perf.warmup: 1}", "Did you mean 'warmup_steps'"),
        ("command: [python]\nbase: {perf.warmup_steps: -1}", "whole number of at least 0"),
        ("command: [python]\nvariants: {a: {needs: {ranks: 2}}}", "starts its own ranks"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(text, message):
    with pytest.raises(UsageError, match=message):
        resolved(text)


def test_the_settings_that_are_recbenchs_own_are_numbers():
    text = "command: [python]\nthreshold: 1e-2\nhang_timeout: 1e3\nbase: {perf.warmup_steps: 2e1}"
    (variant,) = resolved(text, "perf.profile_steps=1e1").variants
    assert (variant.tags["recbench.threshold"], variant.command.hang_timeout) == ("0.01", 1000)
    assert variant.command.perf == {"warmup_steps": 20, "profile_steps": 10}


def test_a_setting_that_changes_nothing_is_warned_of():
    (warning,) = resolved('command: [python, "{size}"]\nbase: {size: 1}', "sise=2").warnings
    assert "no {sise}" in warning


def test_a_dry_run_shows_the_commands_and_plan_refuses_them():
    write("mine.yaml", {"command": ["python", "train.py", "{note}"], "base": {"note": "a b"}})
    assert "train.py 'a b'" in recbench("run", "mine.yaml", "--dry-run")[0]
    assert "only `run` and `bisect`" in recbench("plan", "mine.yaml", "--gpus=2", status=2)[1]


@slow
def test_resume_takes_a_study_that_was_cut_off_in_its_checks_and_keeps_to_one_commit():
    def commit():
        identity = ["-c", "user.name=a", "-c", "user.email=a@example.com"]
        subprocess.run(["git", *identity, "commit", "--quiet", "--allow-empty", "--all", "--message=a"], check=True)
        return subprocess.check_output(["git", "rev-parse", "HEAD"], text=True)[:10]

    def studies():
        return [run.data.tags["recbench.invocation"] for run in stored_runs("night")]

    subprocess.run(["git", "init", "--quiet"], check=True)
    first, content = commit(), {"command": ["python", SCRIPT, "--ms={ms}"], "base": {"ms": 1}}
    recbench("run", write("night.yaml", content))
    (older,) = studies()

    # With `small`, the checks ask this interpreter for a GPU.
    Path("stuck").write_text("#!/bin/sh\ntouch asked\nexec sleep 300\n")
    Path("stuck").chmod(0o755)
    write("night.yaml", content | {"small": {"ms": 1}, "variants": {"a": {"python": str(Path("stuck").absolute())}}})
    with job() as cut_off:
        cut_off.start([*RECBENCH, "run", "night.yaml", "--repeats=2", "--set=ms=2"])
        wait_until(Path("asked").exists)
        assert "still running" in recbench("run", "night.yaml", "--resume", "--set=ms=2", status=2)[1]
    write("night.yaml", content)
    recbench("run", "night.yaml", "--variant=mistyped", status=2)  # A command that is refused is no study.
    assert "It had another --set" in recbench("run", "night.yaml", "--resume", status=2)[1]
    stderr = recbench("run", "night.yaml", "--resume", "--set=ms=2")[1]
    date = re.search(rf"of ([\d: -]{{19}}), at commit {first}, was cut off before its first run", stderr)[1]
    assert studies() == [older, *[studies()[-1]] * 2]
    assert studies()[-1] != older
    assert not list(Path("mlruns").glob("*.json"))

    second = commit()
    stderr = recbench("run", "night.yaml", "--resume", "--set=ms=2", "--repeats=3", status=2)[1]
    assert f"Resuming the study of {date}, at commit {first}." in stderr
    assert f"made at commit {first}, and the rest would be made at commit {second}" in stderr
    assert len(studies()) == 3


@slow
def test_a_study_gives_a_verdict_a_report_and_traces_and_can_be_resumed():
    note = "a b; $(touch x) {ms} 'c"
    content = {"command": ["python", SCRIPT, "--ms={ms}", "--note={note}"], "base": {"ms": 20, "note": ""}}
    write("speed.yaml", content | {"variants": {"quick": {}, "slow": {"ms": 200}}})
    flags = ["--profile", "--set", f"note={note}", "--set", "perf.warmup_steps=1"]
    recbench("run", "speed.yaml", "--repeats=1", *flags)
    assert "in ms" in recbench("run", "speed.yaml", "--resume", *flags, "--set=ms=1", status=2)[1]
    printed, _ = recbench("run", "speed.yaml", "--resume", "--repeats=3", *flags)

    runs = stored_runs("speed")
    assert "slower" in printed
    assert [run.data.tags["recbench.repeat"] for run in runs] == list("001122")
    assert not stored_runs("mine")
    run = next(run for run in runs if run.info.run_name == "slow")
    assert run.data.params == {"ms": "200", "note": note, "own": "1"}
    assert json.loads(artifact(run, "command.log").read_text().splitlines()[0]) == ["--ms=200", f"--note={note}"]
    assert stored_rows(run).warmup.sum() == 1
    assert all(artifact(run, name).exists() for name in ("report.html", "profile/rank0.trace.json.gz"))


@slow
def test_a_command_may_start_torchrun_or_use_the_callback():
    variants = {
        "ranks": {"command": [*TORCHRUN, SCRIPT, "--group=before"]},
        "raises": {"command": [*TORCHRUN, SCRIPT, "--group=before", "--mishap=raises", "--rank=1"]},
        "lightning": {"command": ["python", str(ROOT / "tests/own_script.py"), "mine", "waits"]},
    }
    write("kinds.yaml", {"command": ["python"], "variants": variants})
    Path("stop").touch()
    code, output = run_alone(*RECBENCH, "run", "kinds.yaml")
    runs = {run.info.run_name: run for run in stored_runs("kinds")}
    statuses = {name: run.info.status for name, run in runs.items()}
    assert (code, statuses) == (1, {"ranks": "FINISHED", "raises": "FAILED", "lightning": "FINISHED"}), output
    assert rows_by_rank(stored_rows(runs["ranks"])) == [12, 12]
    assert len(stored_rows(runs["lightning"])) == 1
    assert runs["raises"].data.tags["recbench.failure"] == "Rank 1 failed first: it raised RuntimeError: planted"
    assert not stored_runs("mine")


@slow
def test_a_script_that_records_nothing_fails_or_hangs_is_a_failed_run_with_its_log():
    reasons = {
        "unrecorded": "recorded no step. Put the training loop in `with recbench.Recorder() as recorder:`",
        "stepless": "end each step with `recorder.step()`",
        "twice": "a command records one run",
        "SIGKILL": "The command was killed by SIGKILL.",
        "hangs": "has ended no step for 10 s. If it needs longer, add a larger `hang_timeout`.",
        "exits": "The command exited with 3.",
    }
    variants = {name: {"mishap": name} for name in reasons}
    variants["hangs"]["hang_timeout"] = 10
    variants["exits"]["command"] = ["sh", "-c", "echo {mishap} with $MY_TOKEN; exit 3"]
    base = {"env": {"MY_TOKEN": "hunter2-hunter2"}}
    write("bad.yaml", {"command": ["python", SCRIPT, "--mishap={mishap}"], "base": base, "variants": variants})
    code, output = run_alone(*RECBENCH, "run", "bad.yaml")  # It checks that no process is left.
    assert (code, "hunter2" in output) == (1, False)
    runs = {run.info.run_name: run for run in stored_runs("bad")}
    for name, reason in reasons.items():
        assert runs[name].info.status == "FAILED"
        assert reason in runs[name].data.tags["recbench.failure"]
        assert reason in output
        assert name in artifact(runs[name], "command.log").read_text()
    assert "# The hang." in artifact(runs["hangs"], "failure.txt").read_text()
    assert "exits with (hidden)" in artifact(runs["exits"], "failure.txt").read_text()
    assert len(stored_rows(runs["hangs"])) == 3


@slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_a_study_that_is_stopped(number):
    write("stuck.yaml", {"command": [*TORCHRUN, SCRIPT, "--mishap=hangs", "--group=before"]})
    with job() as started:
        started.start([*RECBENCH, "run", "stuck.yaml"])
        wait_until(Path("hanging").exists, started.outputs)
        next(each for each in started.processes() if each.ppid() == os.getpid()).send_signal(number)
        started.wait()
    recbench("sync")
    (run,) = stored_runs("stuck")
    assert (run.info.status, rows_by_rank(stored_rows(run))) == ("KILLED", [3, 3])


@slow
def test_bisect_runs_each_commits_own_code_on_data_that_git_does_not_track(tmp_path):
    def git(*words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        return subprocess.check_output(["git", *identity, *words], text=True).strip()

    git("init", "-q")
    Path("data").mkdir()
    Path("data/.gitkeep").touch()
    # Before the slow commit, one diverges, and one only does more in a step.
    for number, settings in enumerate([(20, 8, 1), (20, 8, "nan"), (200, 80, 1), (200, 8, 1)]):
        Path("model.py").write_text(f"MS, SAMPLES, LOSS = map(float, {settings})  # {number}\n")
        git("add", ".")
        git("commit", "-qm", f"Commit {number}")
    Path("data/steps").write_text("7")
    Path("train.py").write_text(
        "import pathlib, sys, time, model, recbench\n"
        "with recbench.Recorder() as recorder:\n"
        "    for _ in range(int(pathlib.Path(sys.argv[1] + 'steps').read_text())):\n"
        "        time.sleep(model.MS / 1000)\n"
        "        recorder.step(samples=model.SAMPLES, loss=model.LOSS)\n"
    )
    write("speed.yaml", {"command": ["python", str(tmp_path / "train.py"), "data/"], "threshold": 0.5})
    printed, _ = recbench("bisect", "speed.yaml", "--good=HEAD~3", "--bad=HEAD")
    assert f"The first slow commit is {git('rev-parse', 'HEAD')}" in printed
    refusal = recbench("bisect", "speed.yaml", "--good=HEAD~2", "--bad=HEAD", status=2)[1]
    assert "The good commit does not run. It diverged at step 0." in refusal


@slow
def test_the_example_experiment_runs():
    shutil.copytree(ROOT / "examples", "examples")
    os.chdir("examples")
    recbench("run", "torchrec_dlrm.yaml", "--variant=wide", "--repeats=1", "--set=steps=7", "--set=ranks=1")
    (run,) = stored_runs("torchrec_dlrm")
    assert (run.data.params["width"], len(stored_rows(run))) == ("1024", 7)
