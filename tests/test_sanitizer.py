import re
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, child_environment

# Triton starts a kernel's extra warps through a byte in shared memory, which they read in their first instructions.
# A barrier of the whole block lies between that and each write, but racecheck reports it.
TRITONS_DISPATCH = r"Race reported between Read access at (attend|key_gradients|query_gradients)\+0x1?[0-9a-f]{2} "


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
    assert int(reports) == len(re.findall(TRITONS_DISPATCH, job.stdout)), job.stdout[-3000:]
