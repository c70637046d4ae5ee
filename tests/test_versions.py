"""A study can run another checkout's recbench, as `bisect` and a variant's `python` do, whichever is older."""

import subprocess
from pathlib import Path

import pytest
from helpers import ROOT, artifact, stored_rows, stored_runs
from launching import BATCHES, RECBENCH, config, mishap, run_alone, strategy, write

RELEASE = "fc96edb"

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE, "recbench"], capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs a clone whose history has {RELEASE}")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


@pytest.mark.parametrize("leader", ["current", "released"])
def test_each_version_trains_and_supervises_the_others_ranks(leader, release):
    ours, theirs = (ROOT, release) if leader == "current" else (release, ROOT)
    other = {"env": {"PYTHONPATH": str(theirs)}}
    variants = {
        "ours": {},
        "theirs": other,
        "skipped": other | {"needs": {"ranks": 2}},
        "raises": other | mishap("raises") | {"trainer.devices": 2},
        "hangs": other | mishap("hangs") | strategy(timeout="0:00:04") | {"trainer.devices": 2},
    }
    file = write("versions.yaml", {"base": config(**{"trainer.devices": 1}), "variants": variants})
    code, output = run_alone(*RECBENCH, "run", file, PYTHONPATH=f"{ours}:{ROOT / 'tests'}")
    assert code == 1, output
    assert "needs at least 2 ranks" in output

    runs = {run.info.run_name: run for run in stored_runs("versions")}
    losses = stored_rows(runs["theirs"]).loss.tolist()
    assert len(losses) == BATCHES
    assert losses == stored_rows(runs["ours"]).loss.tolist()
    traceback = artifact(runs["raises"], "failure.txt").read_text()
    assert "Rank 1" in traceback.splitlines()[0]
    assert str(Path(theirs, "recbench/runner/worker.py")) in artifact(runs["raises"], "rank1.log").read_text()
    assert "time.sleep(3600)" in artifact(runs["hangs"], "failure.txt").read_text()
