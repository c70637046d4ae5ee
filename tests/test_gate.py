"""`run --against`, `--until-decided` and `--strict`, and the workflow that uses them."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import threading
import venv
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
import yaml
from helpers import ROOT, child_environment, recbench, stored_runs
from hypothesis import given
from hypothesis import strategies as st
from launching import srun_variables
from made_up import HOSTILE, Shelf, as_json, call, taking
from test_builds import FAST, SLOW, contents, write_experiment

from recbench.analysis.commits import git
from recbench.analysis.statistics import looks
from recbench.cli import run as run_command
from recbench.cli.main import build_parser
from recbench.errors import UsageError
from recbench.micro.selfcheck import calibration
from recbench.runner import experiment
from recbench.runner.against import checked_out
from recbench.runner.resolve import Options
from recbench.runner.study import Study

WORKFLOW = ROOT / "examples/github-workflow.yml"
# It sets the clock forward by the model's seconds, far above any machine's noise. Its argument scales a side's runs in
# turn, and a file in the folder that PLAN names makes a run fail.
TRAIN = """
import os, pathlib, sys, time, model, recbench
name, *factors = sys.argv[1].split()
count = pathlib.Path(os.environ["PLAN"], f"{name}-{model.SECONDS}")
done = len(count.read_text()) if count.exists() else 0
if (trap := count.with_name(f"{count.name}-fails-{done}")).exists():
    trap.unlink()
    sys.exit(3)
count.write_text("." * (done + 1))
seconds = model.SECONDS * float(factors[done] if factors and model.IS_NEW else 1)
with recbench.Recorder() as recorder:
    for _ in range(7):
        time.perf_counter = lambda clock=time.perf_counter: clock() + seconds
        recorder.step()
"""
OLD, NEW = "SECONDS, IS_NEW = 1000, False", "SECONDS, IS_NEW = 3000, True"
AUTHOR = ("-c", "user.name=test", "-c", "user.email=test@example.com")


def put(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text if isinstance(text, str) else yaml.safe_dump(text))


def commit(files):
    put(files)
    git(Path(), "add", "--all")
    git(Path(), *AUTHOR, "commit", "--allow-empty", "--message=change")
    return git(Path(), "rev-parse", "HEAD")


@pytest.fixture
def repo(tmp_path, monkeypatch):
    git(tmp_path, "init", "--initial-branch=main", "repo")
    (tmp_path / "tmp").mkdir()
    monkeypatch.chdir(tmp_path / "repo")
    os.environ.update(PLAN=str(tmp_path), TMPDIR=str(tmp_path / "tmp"))
    return tmp_path / "repo"


def outputs(file="speed.yaml"):
    """What each side's command prints, started as a study would start it, and the warnings."""
    loaded = experiment.load(Path(file))
    with checked_out("HEAD", Path(file)) as against, Study("speed", []) as study:
        ours = against.resolve(loaded, loaded.select(None), Options(), study)
        both, printed = against.add_to(ours, Options(), study), {}
        for variant in both.variants:
            study.check(variant)
            env, command = variant.env, study.checked[variant.name].job
            done = subprocess.run(
                command.arguments, cwd=env.folder, env=env.variables(), capture_output=True, text=True
            )
            printed[variant.name.replace(against.short, "")] = (done.stdout + done.stderr).strip()
    return printed, " ".join(both.warnings)


@pytest.mark.cold
def test_the_commit_runs_its_own_code_however_the_checkout_is_installed(repo):
    show = "import sys, importlib; print(importlib.import_module(sys.argv[1]).WHICH)"
    modules = ["lib/on_path.py", "python/hooked/__init__.py", "src/copied.py"]
    commit({".gitignore": "env", "show.py": show, **dict.fromkeys(modules, "WHICH = 'old'")})
    put(dict.fromkeys([*modules, "lib/added.py", "python/hooked/added.py", "lib/deep/er/added.py"], "WHICH = 'new'"))
    venv.create("env")
    site = Path(sysconfig.get_path("purelib", vars={"base": "env"}))
    # As setuptools' editable installs do, it also offers the package's submodules.
    hook = f"""if True:
        import sys, types, importlib.machinery as machinery
        folders = {{"hooked": "{repo}/python", "hooked.added": "{repo}/python/hooked"}}
        find = lambda name, *_: machinery.PathFinder.find_spec(name, [folders[name]]) if name in folders else None
        sys.meta_path.append(types.SimpleNamespace(find_spec=find))
    """
    installed = {"a.pth": f"{repo}/lib\nimport hook", "hook.py": hook, "copied.py": "WHICH = 'stale'"}
    put({site / name: text for name, text in installed.items()} | {site / "other.py": "WHICH = 'installed'"})
    names = ["on_path", "hooked", "copied", "other", "added", "hooked.added", "deep.er.added"]
    variants = {name: {"module": name} for name in names}
    variants["wrapped"] = {"command": ["sh", "-c", f"cd {repo} && python show.py copied"]}
    put(
        {
            "speed.yaml": {
                "command": ["python", "show.py", "{module}"],
                "base": {"python": "env/bin/python"},
                "variants": variants,
            }
        }
    )

    printed, warnings = outputs()
    assert [(printed[f"{name}@"], printed[name]) for name in names[:4]] == [("old", "new")] * 3 + [("installed",) * 2]
    for name in names[4:]:
        assert (printed[name], f"No module named '{name}'" in printed[f"{name}@"]) == ("new", True)
    assert "show.py is the working tree's, and not this commit's" in printed["wrapped@"]
    assert "has no speed.yaml, so both sides use the working tree's" in warnings


@pytest.mark.cold
def test_a_new_script_in_a_new_folder_times_the_commit_on_untracked_data(repo, tmp_path, monkeypatch):
    commit({"model.py": "WHICH = 'old'", "data/.gitkeep": "", ".gitignore": "*.bin"})
    script = (
        "import model, builtins; print(model.WHICH, open('../../data/a.bin').read(), open('b').read(), builtins.MINE)"
    )
    put({"model.py": "WHICH = 'new'", "data/a.bin": "ignored", "bench/x/b": "untracked", "bench/x/show.py": script})
    put({tmp_path / "site/sitecustomize.py": "import builtins; builtins.MINE = 'customized'"})
    put({"bench/x/speed.yaml": {"command": ["python", "show.py"]}})
    git(repo, "add", "bench/x/show.py")
    before = contents(repo)
    monkeypatch.chdir("bench/x")
    os.environ.update(PYTHONPATH=str(tmp_path / "site"), PYTHONDONTWRITEBYTECODE="1")
    printed, _ = outputs()
    assert printed == {"base@": "old ignored untracked customized", "base": "new ignored untracked customized"}
    assert contents(repo) == before


def test_the_commit_can_clear_an_untracked_folder_and_leaves_the_users_alone(repo):
    script = "import os, shutil, model; model.OLD and shutil.rmtree('out'); print(os.path.exists('out/deep/log'))"
    files = {"model.py": "OLD = True", "clean.py": script, ".gitignore": "out"}
    commit(files | {"speed.yaml": {"command": ["python", "clean.py"]}})
    put({"model.py": "OLD = False", "out/deep/log": "kept"})
    assert outputs()[0] == {"base@": "False", "base": "True"}


def test_each_side_has_its_own_experiment_file(repo):
    commit({"speed.yaml": {"command": ["echo", "--old={x}"], "variants": {"a": {"x": 1}, "gone": {"x": 2}}}})
    assert "the same code runs on both sides" in outputs()[1]
    put({"speed.yaml": {"command": ["echo", "--new={x}"], "variants": {"a": {"x": 3}, "added": {"x": 4}}}})
    assert outputs() == ({"a@": "--old=1", "a": "--new=3", "added": "--new=4"}, "")
    put({"vendored/a.py": "", "other.yaml": {"command": ["echo"], "base": {"env": {"PYTHONPATH": "vendored"}}}})
    assert "has no vendored, so its PYTHONPATH lacks that" in outputs("other.yaml")[1]
    put({"speed.yaml": {"command": ["echo"], "variants": {"renamed": {}}}})
    with pytest.raises(UsageError, match=r"At \w{7}: speed.yaml had only other variants \(a, gone\)"):
        outputs()


def test_what_cannot_be_done_is_refused_before_anything_runs(repo, tmp_path, monkeypatch):
    def refused(words, complaint):
        with pytest.raises(UsageError, match=complaint):
            run_command.main(build_parser().parse_args(["run", str(repo / "speed.yaml"), *words.split()]))
        assert not Path("mlruns").exists()

    commit({"speed.yaml": "command: ["})
    commit({"speed.yaml": {"command": ["false"]}})
    refused("--against=HEAD~1", r"At \w{7}: .*speed.yaml")
    refused("--against=mian", "--against mian is not a commit")
    refused("--against=", "is not a commit")
    refused("--against=--all", "is not a commit")
    refused("--strict", "nothing to judge")
    refused("--until-decided", "nothing to judge")
    refused("--against=HEAD --fail-on-regression --repeats=1", "One repeat")
    refused("--against=HEAD --max-repeats=9", "limit of --until-decided")
    refused("--against=HEAD --until-decided --max-repeats=3", "must be more")
    refused("--threshold=5", "a share")
    refused("--within=rss_gib.max", "a metric and a number")
    refused("--best=val/score", "Add --better")
    git(tmp_path, "clone", "--depth=1", repo.as_uri(), "shallow")
    monkeypatch.chdir(tmp_path / "shallow")
    refused("--against=HEAD~1", "shallow clone")
    monkeypatch.chdir(tmp_path)
    refused("--against=HEAD", "not in a git checkout")
    os.environ.update(srun_variables(0, 1, 2, "127.0.0.1", 1))
    refused("--against=HEAD", "without srun")


@given(st.integers(2, 50), st.integers(1, 200))
def test_the_looks_are_few_and_end_at_the_limit(first, more):
    counts = looks(first, first + more)
    assert (counts[0], counts[-1], counts) == (first, first + more, sorted(set(counts)))
    assert len(counts) <= 11


def test_adding_repeats_raises_no_more_alarms_where_looking_after_each_does():
    runs = calibration.simulated_runs(0.02, 100)
    sound, naive = (calibration.until_decided(runs, 0, 0, 10, 60, naive) for naive in (False, True))
    assert 1 - sound.verdicts["inconclusive"] <= 0.05 < 1 - naive.verdicts["inconclusive"]
    found = calibration.until_decided(runs, 0.3, 0.05, 20, 10)
    assert (found.verdicts, found.repeats < 5) == ({"slower": 1}, True)


@pytest.mark.skipif("RECBENCH_NOISE_CSV" not in os.environ, reason="needs a recording of identical runs")
@pytest.mark.parametrize("threshold", [0, 0.05])
def test_adding_repeats_raises_few_alarms_on_a_recording(threshold):
    found = calibration.until_decided(
        calibration.read_recording(Path(os.environ["RECBENCH_NOISE_CSV"])), 0, threshold, 20, 200
    )
    assert max(found.gated, found.verdicts.get("slower", 0) + found.verdicts.get("faster", 0)) <= 0.05


def test_strict_fails_what_is_inconclusive_and_a_new_variant_passes_unless_it_fails(capsys):
    shelf = Shelf()
    shelf.study({"a": taking(10), "b": taking(10.5)})
    assert "The gate passes" in call(capsys, "compare", "study", "--markdown", "--fail-on-regression").out
    assert as_json(capsys, "compare", "study", "--strict", status=1)["gate_failures"] == [
        "b is inconclusive in step_ms"
    ]
    assert as_json(capsys, "compare", "study", "--strict", "--threshold=0.3")["gate_failures"] == []

    new = {"tags": {"recbench.new_since": "f" * 40}}
    shelf.study({"a": taking(10, tags={"recbench.against": "f" * 40})}, 2, "second")
    shelf.study({"a": taking(5), "b": taking(50, **new), "c": taking(1, status="FAILED", **new)}, 2, "second")
    found = as_json(capsys, "compare", "study", "--strict", status=1)
    assert [(each["baseline"], each["candidate"]) for each in found["comparisons"]] == [("a@fffffff", "a")]
    assert found["gate_failures"] == ["c is new, and has runs that cannot be used"]


@pytest.mark.slow
def test_repeats_are_added_only_where_they_are_needed_also_after_a_resume(repo, tmp_path):
    variants = {"clear": {"plan": "clear"}, "noisy": {"plan": "noisy 0.9 1.1 1"}}
    speed = {"command": ["python", "train.py", "{plan}"], "variants": variants}
    base = commit({"train.py": TRAIN, "model.py": OLD, "speed.yaml": speed})
    put({"model.py": NEW, tmp_path / "noisy-1000-fails-2": ""})
    flags = "run", "speed.yaml", "--against=main", "--until-decided", "--max-repeats=3"
    assert "Going on to 3 with noisy@" in recbench(*flags, "--repeats=2", "--threshold=0.1", status=1)[1]
    assert "in --best or --within, --threshold" in recbench(*flags, "--resume", "--best=step_ms", status=2)[1]
    printed, said = recbench(*flags, "--resume", "--threshold=0.1", "--strict", status=1)
    assert "The gate fails: noisy is slower in step_ms." in said

    runs = stored_runs("speed")
    sides = [(run.info.run_name, run.data.tags.get("recbench.against"), run.data.tags["git.dirty"]) for run in runs]
    assert Counter(sides) == {
        ("clear", base, "False"): 2,
        ("clear", None, "True"): 2,
        ("noisy", base, "False"): 4,
        ("noisy", None, "True"): 3,
    }
    assert all(first[0] == second[0] for first, second in zip(sides[:10:2], sides[1::2], strict=True))
    for each in json.loads(recbench("compare", "speed", "--json")[0])["comparisons"]:
        assert (each["baseline"], each["verdict"]) == (f"{each['candidate']}@{base[:7]}", "slower")
        assert (each["paired"], each["threshold"]) == (True, 0.1)
        assert each["confidence"] == pytest.approx(1 - 0.05 / 2 / 2)  # Two variants, and two looks.
        assert "{:+.1%} to {:+.1%}".format(*(end - 1 for end in each["interval"])) in printed


@pytest.mark.slow
def test_a_lightning_experiment_is_gated_and_nothing_is_left_behind(repo, tmp_path):
    write_experiment("speed.yaml")
    base = commit({"library.py": SLOW})
    put({"library.py": FAST})
    os.utime("speed.yaml", (0, 0))  # A `git status` would now write to the index.
    os.environ["PYTHONPATH"] = str(repo)
    before = contents(repo)
    flags = "--against=HEAD", "--strict", "--repeats=2", "--size=small", "--best=step_ms"
    printed, said = recbench("run", "speed.yaml", *flags)
    assert all(words in printed for words in ("speed: 1 faster", "Best in step_ms: base\n", "not the working tree's"))
    assert "The gate passes." in said
    assert [run.data.tags["git.commit"] for run in stored_runs("speed")] == [base] * 4
    assert {path: data for path, data in contents(repo).items() if path.suffix != ".pyc"} == before
    assert not list(tmp_path.glob("tmp/recbench-*"))


def step(name):
    jobs = yaml.safe_load(WORKFLOW.read_text())["jobs"].values()
    return next(each for job in jobs for each in job["steps"] if each.get("id") == name)


def run_step(name, **variables):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = child_environment() | step(name)["env"] | variables | {"PATH": path, "GITHUB_REPOSITORY": "me/mine"}
    subprocess.run(["bash", "-eo", "pipefail", "-c", step(name)["run"]], env=variables, check=True)


@pytest.mark.skipif(not all(map(shutil.which, ("actionlint", "shellcheck"))), reason="needs actionlint and shellcheck")
def test_the_workflow_passes_actionlint():
    def complaints(text):
        return subprocess.run(["actionlint", "-"], input=text, capture_output=True, text=True)

    assert ((done := complaints(WORKFLOW.read_text())).returncode, done.stdout) == (0, "")
    assert "SC2086" in complaints(WORKFLOW.read_text().replace('"$EXPERIMENT"', "$GITHUB_HEAD_REF")).stdout


@pytest.mark.slow
def test_the_workflow_fails_a_slow_pull_request_and_writes_why(repo, tmp_path, monkeypatch):
    commit({"train.py": TRAIN, "model.py": OLD, "experiments/speed.yaml": {"command": ["python", "train.py", "a"]}})
    git(repo, "switch", "--create", "change")
    commit({"model.py": NEW})
    git(repo, "switch", "main")
    base = commit({"README": "The base has moved on."})
    git(repo, *AUTHOR, "merge", "--no-edit", "change")
    git(tmp_path, "clone", "--depth=2", repo.as_uri(), "workspace")
    monkeypatch.chdir(tmp_path / "workspace")
    recbench(*shlex.split(step("run")["run"].replace("$EXPERIMENT", "speed"))[1:], status=1)
    job = {"GITHUB_SERVER_URL": "http://127.0.0.1", "GITHUB_RUN_ID": "7", "GITHUB_STEP_SUMMARY": "summary"}
    run_step("write", EXPERIMENT="speed", OUTCOME="failure", RUNNER_TEMP=str(tmp_path), **job)
    verdicts = (tmp_path / "recbench/verdicts.md").read_text()
    assert verdicts == Path("summary").read_text()
    assert all(words in verdicts for words in ("speed: 1 slower", "The gate fails:", base[:7], "**failure**"))
    assert (tmp_path / "recbench/report.html").exists()


@pytest.mark.skipif(not all(map(shutil.which, ("jq", "curl"))), reason="needs jq and curl")
def test_the_workflow_updates_its_own_comment_and_no_other():
    others = [{"id": at, "user": {"login": "someone"}, "body": "<!-- recbench --> Mine."} for at in range(100)]
    comments = [*map(dict, others), {"id": 100, "user": {"login": "github-actions[bot]"}, "body": "Another job's."}]

    class Comments(BaseHTTPRequestHandler):
        def do_GET(self):
            page = int(parse_qs(urlsplit(self.path).query)["page"][0])
            self.answer(comments[100 * (page - 1) : 100 * page])

        def do_POST(self):
            assert self.path == "/repos/me/mine/issues/5/comments"
            comments.append({"id": len(comments), "user": {"login": "github-actions[bot]"}})
            self.edit(comments[-1])

        def do_PATCH(self):
            self.edit(comments[int(self.path.removeprefix("/repos/me/mine/issues/comments/"))])

        def edit(self, comment):
            comment.update(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.answer(comment)

        def answer(self, content):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

    with HTTPServer(("127.0.0.1", 0), Comments) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for text in (f"{HOSTILE} $(touch x)", "é" * 70_000):
            Path("verdicts.md").write_text(text)
            run_step(
                "post", TOKEN="none", NUMBER="5", GITHUB_API_URL=f"http://127.0.0.1:{server.server_port}", no_proxy="*"
            )
            assert (comments[:100], comments[100]["body"], len(comments)) == (others, "Another job's.", 102)
            assert comments[101]["body"].startswith(f"<!-- recbench -->\n{text[:60_000]}")
            assert len(comments[101]["body"]) < 65_536
        server.shutdown()
    assert not Path("x").exists()
