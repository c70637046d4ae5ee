import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, child_environment

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs the CUDA toolkit's compute-sanitizer"),
]

# That of 2025.3 misses the block's barriers between Triton's groups of warps, and reports races across them.
SOUND_RACECHECK = (2026, 4)


def sanitize(tool, *arguments, **variables):
    """The number of reports, and their text."""
    version = re.search(r"Version (\d+)\.(\d+)", subprocess.check_output(["compute-sanitizer", "--version"], text=True))
    if tool == "racecheck" and tuple(map(int, version.groups())) < SOUND_RACECHECK:
        pytest.skip("needs compute-sanitizer 2026.4, which is in the package nvidia-cuda-sanitizer-api 13.5")
    # The caching allocator would hide accesses past a tensor's end.
    environment = child_environment() | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} | variables
    command = ["compute-sanitizer", "--tool", tool, sys.executable, ROOT / "tests/sanitizer_job.py", *arguments]
    job = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert job.returncode == 0, job.stdout[-3000:] + job.stderr[-3000:]
    assert "finished" in job.stdout
    (reports,) = re.findall(r"SUMMARY: (\d+) (?:error|hazard)", job.stdout)
    return int(reports), job.stdout


@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_the_kernels_are_clean(tool):
    reports, text = sanitize(tool)
    assert reports == 0, text[:3000]


def test_a_planted_race_is_found():
    reports, text = sanitize("racecheck", "racy", TRITON_CACHE_DIR=str(Path("triton").absolute()))
    assert reports
    assert "attend" in text
