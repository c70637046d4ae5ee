"""The kernels fit the GPUs that no test runs on. These are the tightest cases: `compile_job.py all` has the rest."""

import subprocess
import sys

import pytest
import torch
from helpers import ROOT, child_environment

from recbench.kernels import triton_attention


def compiled(part, *capabilities):
    command = [sys.executable, ROOT / "tests/compile_job.py", part, "--sm", *map(str, capabilities)]
    job = subprocess.run(command, env=child_environment() | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert job.returncode == 0, job.stderr[-3000:]
    return job.stdout.split()


@pytest.mark.parametrize(
    ("kib", "hopper", "kind"),
    [(99, False, "99 KiB"), (163, False, "A100"), (227, True, "Hopper"), (227, False, "B200")],
)
def test_tiles_go_by_shared_memory(kib, hopper, kind, monkeypatch):
    monkeypatch.setattr(triton_attention, "shared_memory", lambda _: 1024 * kib)
    monkeypatch.setattr(triton_attention, "is_hopper", lambda _: hopper)
    for dtype, expected in (torch.bfloat16, kind), (torch.float16, kind), (torch.float32, "float32"):
        assert triton_attention.choose_tiles(torch.device("cuda"), dtype) is triton_attention.TILES[expected]


@pytest.mark.slow
def test_the_widest_attention_fits():
    assert compiled("tightest", 80, 86, 100, 120) == ["attention_pass"] * 8


@pytest.mark.slow
def test_dlrmv4_in_fp8_fits_ada():
    assert {"rows_pass", "gate_backward", "convert", "gather"} <= set(compiled("dlrmv4", 89))
