"""Variants with their own interpreter and environment, and `recbench bisect`."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from collections import Counter
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from helpers import child_environment, recbench, stored_runs
from launching import wait_until

from recbench.analysis.commits import git
from recbench.errors import UsageError
from recbench.runner import experiment, forkserver
from recbench.runner.bisect import BisectClone, CommitRange
from recbench.runner.forkserver_client import ForkServer, PythonEnv
from recbench.runner.study import in_random_blocks

# It sets the clock forward in each step. That takes no time, and is far above any machine's noise.
LIBRARY = """
import os, time
from lightning.pytorch import Callback

class Work(Callback):
    def on_train_batch_start(self, *_):
        clock, seconds = time.perf_counter, {seconds} + float(os.environ.get("EXTRA_SECONDS", 0))
        time.perf_counter = lambda: clock() + seconds
"""
MIG = "MIG-00000000-0000-0000-0000-000000000000"
FAST, SLOW = (LIBRARY.format(seconds=seconds) for seconds in (1000, 3000))


def write_experiment(name, **content):
    short = {"trainer.accelerator": "cpu", "data": {"batches": 6, "batch_size": 4, "eval_batches": 0}}
    short |= {"perf.warmup_steps": 1, "trainer.callbacks": [{"class_path": "library.Work"}]}
    base = experiment.load(experiment.find("smoke")).config("dlrm", "small", [short])
    Path(name).write_text(yaml.safe_dump({"base": base} | content, sort_keys=False))
    return name


def make_repository(folder, versions):
    """A commit for each text of `library.py`, where None deletes it."""
    folder.mkdir()
    git(folder, "init")
    commits = []
    for number, text in enumerate(versions):
        (folder / "library.py").write_text(text) if text else (folder / "library.py").unlink()
        git(folder, "add", "--all")
        author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        git(folder, *author, "commit", "--allow-empty", "-m", f"change {number}")
        commits.append(git(folder, "rev-parse", "HEAD"))
    return commits


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and "mlruns" not in path.parts}


@pytest.mark.cold
@pytest.mark.parametrize(
    ("own", "variant", "expected"),
    [
        ({}, {}, ("passive", "3000")),
        ({"OMP_WAIT_POLICY": "active"}, {}, ("active", None)),
        ({}, {"GOMP_SPINCOUNT": "5"}, (None, "5")),
        ({}, {"OMP_WAIT_POLICY": None}, (None, None)),
    ],
)
def test_a_ranks_idle_threads_spin_briefly_unless_the_user_has_chosen(own, variant, expected):
    del os.environ["OMP_WAIT_POLICY"]
    os.environ.update(own)
    server = ForkServer(PythonEnv.take_from({"env": variant}), [])
    variables = wait_until(psutil.Process(server._process.pid).environ)
    server.close()
    assert (variables.get("OMP_WAIT_POLICY"), variables.get("GOMP_SPINCOUNT")) == expected


def test_each_block_has_every_variant_in_a_random_order():
    order = list(in_random_blocks(["a", "b", "c"], range(600)))
    assert [repeat for repeat, _ in order] == sorted([*range(600)] * 3)
    blocks = Counter("".join(variant for _, variant in order[at : at + 3]) for at in range(0, 1800, 3))
    assert {"".join(sorted(block)) for block in blocks} == {"abc"}
    assert len(blocks) == 6
    assert min(blocks.values()) > 40


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"python": "no/such/python"}, "not a program"),
        ({"env": ["A=1"]}, "must be a mapping"),
        ({"env": {"A=": 1}}, "cannot set"),
        ({"env": {"A": True}}, "in quotes"),
        ({"env": {"A": 12.10}}, "in quotes"),
        ({"env": {"PYTHONPATH": ".:typo"}}, "'typo', which does not exist"),
    ],
)
def test_a_bad_build_is_refused(config, message):
    with pytest.raises(UsageError, match=message):
        PythonEnv.take_from(config)


def test_env_is_literal_and_pythonpath_goes_first(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "mine")
    monkeypatch.setenv("GONE", "1")
    Path("theirs").mkdir()
    variables = PythonEnv.take_from(
        {"env": {"PYTHONPATH": "theirs", "GONE": None, "A": "$HOME; b", "N": 2}}
    ).variables()
    assert [variables.get(name) for name in ("PYTHONPATH", "GONE", "A", "N")] == ["theirs:mine", None, "$HOME; b", "2"]


@pytest.mark.parametrize(("culprit", "broken"), [(1, []), (6, [3, 4]), (8, [4]), (5, [3, 4]), (2, list(range(1, 8)))])
def test_the_search_ends_on_the_culprit_or_on_the_skipped_commits_around_it(culprit, broken, tmp_path):
    commits = make_repository(tmp_path / "repo", ["x"] * 9)
    scratch = BisectClone(CommitRange(tmp_path / "repo", "HEAD~8", "HEAD"), tmp_path)
    while commit := scratch.next_commit():
        number = commits.index(commit)
        scratch.mark(commit, "skip" if number in broken else "bad" if number >= culprit else "good")
    first = next(number for number in range(culprit, 0, -1) if number - 1 not in broken)
    last = next(number for number in range(culprit, 9) if number not in broken)
    assert scratch.suspects() == commits[first : last + 1]


def test_a_shallow_clone_can_be_searched_and_a_partial_one_is_refused(tmp_path):
    commits = make_repository(repo := tmp_path / "repo", list("abcde"))
    git(repo, "config", "uploadpack.allowFilter", "true")
    for name, flag in (("shallow", "--depth=3"), ("partial", "--filter=blob:none")):
        git(tmp_path, "clone", "--no-checkout", flag, repo.as_uri(), name)
        (tmp_path / f"{name}-scratch").mkdir()
    git(tmp_path / "shallow", "reset", "--hard", "HEAD~2")
    scratch = BisectClone(CommitRange(tmp_path / "shallow", "HEAD", "origin/HEAD"), tmp_path / "shallow-scratch")
    assert (scratch.check_out(scratch.next_commit()).folder / "library.py").read_text() == "d"
    with pytest.raises(UsageError, match="use a full one"):
        BisectClone(CommitRange(tmp_path / "partial", "HEAD~2", "HEAD"), tmp_path / "partial-scratch").check_out(
            commits[2]
        )


def test_an_editable_install_is_imported_from_the_worktree(tmp_path):
    for root in ("checkout", "worktree"):
        for file in ("on_path/plain.py", "hooked/package/__init__.py", "hooked/package/part.py", f"hooked/{root}.py"):
            (tmp_path / root / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / root / file).write_text(f"print({root!r})")
    program = """if True:
        import os, sys, types
        from importlib.machinery import PathFinder
        from recbench.runner.from_worktree import FromWorktree
        sys.path.append("checkout/on_path")
        sys.meta_path.append(types.SimpleNamespace(find_spec=lambda name, *_: PathFinder.find_spec(name, [hooked])))
        hooked = os.path.abspath("checkout/hooked")
        FromWorktree(*map(os.path.realpath, ["checkout", "worktree"])).install()
        import plain, package.part
        sys.path.clear()
        import checkout
    """
    done = subprocess.run([sys.executable, "-c", program], env=child_environment(), capture_output=True, text=True)
    assert done.stdout.split() == ["worktree"] * 3
    assert "No module named 'checkout' in this commit" in done.stderr


def test_bad_revisions_are_refused(tmp_path):
    make_repository(repo := tmp_path / "repo", ["x"] * 2)
    for folder, good, bad, message in [
        (tmp_path, "HEAD~1", "HEAD", "not in a git checkout"),
        (repo, "--all", "HEAD", "--good --all is not a commit"),
        (repo, "HEAD", "HEAD~1", "must be an ancestor"),
        (repo, "HEAD", "HEAD", "must be an ancestor"),
    ]:
        with pytest.raises(UsageError, match=message):
            CommitRange(folder, good, bad)


def test_the_servers_imports_do_not_see_a_mig_instance_and_its_ranks_do():
    os.environ["CUDA_VISIBLE_DEVICES"] = MIG
    with forkserver._without_starting_cuda():
        assert torch.cuda._parse_visible_devices() == [0]  # Which torch can count through NVML.
    assert torch.cuda._parse_visible_devices() == [MIG]


@pytest.mark.gpu
def test_a_server_that_was_given_a_mig_instance_has_not_started_cuda():
    """CUDA reads the variable when it starts. So a child can use the real GPU only if the imports did not start it."""
    script = """if True:
        import os
        from recbench.runner import forkserver
        forkserver._load(True, [], [])
        import torch
        if not os.fork():
            del os.environ["CUDA_VISIBLE_DEVICES"]
            print(torch.ones(2, device="cuda").sum().item(), flush=True)
            os._exit(0)
        os.wait()
    """
    variables = child_environment() | {"CUDA_VISIBLE_DEVICES": MIG, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    assert subprocess.check_output([sys.executable, "-c", script], env=variables, text=True).split()[-1:] == ["2.0"]


@pytest.mark.slow
def test_two_builds_run_side_by_side(tmp_path):
    for folder, library in (("old", FAST), ("new", SLOW)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "library.py").write_text(library)
    venv.create(tmp_path / "other")
    (site,) = tmp_path.glob("other/lib/*/site-packages")
    (site / "more.pth").write_text(f"{sysconfig.get_path('purelib')}\n{tmp_path / 'new'}\n")
    variants = {
        "old": {"env": {"PYTHONPATH": "old"}},
        "new": {"python": "other/bin/python"},
        "1e3": {"extends": "old", "env.EXTRA_SECONDS": "-800", "env.HUB_TOKEN": "hunter2"},
    }
    stdout, _ = recbench("run", write_experiment("builds.yaml", repeats=2, threshold=0.1, variants=variants))
    assert "builds: 1 slower, 1 faster" in stdout
    new, tuned = json.loads(recbench("compare", "builds", "--json")[0])["comparisons"]
    assert new["verdict"] == "slower"
    assert new["paired"]
    assert new["threshold"] == 0.1
    assert tuned["verdict"] == "faster"
    assert {each["key"] for each in new["differences"]} == {"env.PYTHONPATH", "env.python"}
    assert {each["candidate"] for each in tuned["differences"]} == {"-800", "(hidden)"}
    assert not any(b"hunter2" in path.read_bytes() for path in Path("mlruns").rglob("*") if path.is_file())

    venv.create(tmp_path / "empty")
    broken = write_experiment("broken.yaml", variants={"bare": {"python": "empty/bin/python"}})
    assert "variant bare: torch is not installed" in recbench("run", broken, "--size=small", status=2)[1]


@pytest.mark.slow
def test_bisect_finds_the_slow_commit_and_leaves_the_checkout_untouched(tmp_path, monkeypatch):
    # The middle commit has no library, and must not run with the checkout's instead.
    versions = [FAST, "def broken(:", "def broken(:", None, FAST, SLOW, SLOW]
    commits = make_repository(repo := tmp_path / "repo", versions)
    monkeypatch.chdir(repo)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(repo), os.environ.get("PYTHONPATH")])))
    Path("library.py").write_text("# Work in progress\n" + versions[-1])
    write_experiment("speed.yaml", threshold=0.2)
    status, before = git(repo, "status", "--porcelain"), contents(repo)

    options = ["--good", commits[0], "--bad", "HEAD", "--size=small", "--repeats=2"]
    stdout, stderr = recbench("bisect", "speed.yaml", *options)
    assert stdout.startswith(f"The first slow commit is {commits[5]} change 5")
    assert f"{commits[3][:10]}: skip" in stderr
    assert contents(repo) == before
    assert git(repo, "status", "--porcelain") == status
    for run in stored_runs("speed-bisect"):
        assert run.data.tags["git.commit"].startswith(run.info.run_name)
    hint = stderr.splitlines()[-1].partition("recbench ")[2]
    assert "is unexplained" in recbench(*hint.split())[0]


@pytest.mark.slow
def test_bisect_refuses_when_there_is_nothing_to_find(tmp_path):
    make_repository(tmp_path / "repo", ["raise ImportError", SLOW, FAST])
    command = ["bisect", write_experiment("speed.yaml"), "--repo=repo", "--bad=HEAD", "--size=small", "--repeats=2"]
    assert "The good commit does not run" in recbench(*command, "--good=HEAD~2", status=2)[1]
    assert "is not shown to be slower" in recbench(*command, "--good=HEAD~1", status=2)[1]
