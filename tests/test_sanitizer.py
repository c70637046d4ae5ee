import re
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, child_environment


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs the CUDA toolkit's compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_the_kernels_are_clean(tool):
    # The caching allocator would hide accesses past a tensor's end.
    environment = child_environment() | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    command = ["compute-sanitizer", "--tool", tool, sys.executable, ROOT / "tests/sanitizer_job.py"]
    job = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert job.returncode == 0, job.stdout[-3000:] + job.stderr[-3000:]
    assert "trained" in job.stdout
    (reports,) = re.findall(r"SUMMARY: (\d+) (?:error|hazard)", job.stdout)
    assert int(reports) == 0, job.stdout[-3000:]
