import itertools
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, child_environment
from test_hopper import on_hopper

from recbench.kernels.devices import is_hopper

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs the CUDA toolkit's compute-sanitizer"),
]

# Older ones miss the barriers through which Triton starts a kernel's extra warps, and report races across them.
SOUND_RACECHECK = (2026, 1)
HOPPER_PARTS = ["narrow_heads", "wide_heads", "ring"]
PARTS = [*HOPPER_PARTS, "portable", "last_layer"]


def sanitize(tool, part, build):
    """The number of reports, and their text."""
    version = re.search(r"Version (\d+)\.(\d+)", subprocess.check_output(["compute-sanitizer", "--version"], text=True))
    if tool == "racecheck" and tuple(map(int, version.groups())) < SOUND_RACECHECK:
        pytest.skip("needs compute-sanitizer 2026.1 or newer, such as that of nvidia-cuda-sanitizer-api 13.5")
    # The caching allocator would hide accesses past a tensor's end.
    environment = child_environment() | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    if build != "shipped":
        environment["TRITON_CACHE_DIR"] = str(Path("triton").absolute())  # Its keys do not tell the builds apart.
    command = ["compute-sanitizer", "--tool", tool, sys.executable, ROOT / "tests/sanitizer_job.py", part, build]
    job = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert job.returncode == 0, job.stdout[-3000:] + job.stderr[-3000:]
    assert "finished" in job.stdout
    (reports,) = re.findall(r"SUMMARY: (\d+) (?:error|hazard)", job.stdout)
    return int(reports), job.stdout


@pytest.mark.parametrize(
    ("part", "tool"), [*itertools.product(PARTS, ["memcheck", "synccheck", "racecheck"]), ("tables", "memcheck")]
)
def test_the_kernels_are_clean(part, tool):
    if part in HOPPER_PARTS and not is_hopper(torch.device("cuda")):
        pytest.skip("needs a Hopper GPU")
    reports, text = sanitize(tool, part, "shipped")
    assert reports == 0, text[:3000]


@on_hopper
@pytest.mark.parametrize("part", HOPPER_PARTS)
def test_no_race_hides_behind_stmatrix(part):
    reports, text = sanitize("racecheck", part, "plain")
    assert reports == 0, text[:3000]


@on_hopper
def test_a_planted_race_is_found():
    reports, text = sanitize("racecheck", "one_tile", "racy")
    assert reports
    assert "in tiles.py" in text
