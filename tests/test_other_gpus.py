"""The kernels fit the GPUs that no test runs on. These are the tightest cases: `compile_job.py all` has the rest."""

import subprocess
import sys

import pytest
import torch
from helpers import ROOT, child_environment
from unwritten import stores_of_unwritten_bytes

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


@pytest.mark.slow
def test_the_casts_to_fp8_store_only_what_they_have_made():
    assert compiled("casts", 89, 90) == ["convert"] * 10


def test_a_cast_that_comes_after_its_use_is_found():
    load, cast = "LDG.E R2, desc[UR8][R6.64]", "F2FP.SATFINITE.E4M3.F32.PACK_AB_MERGE_C R3, R2, R2, R9"
    use, store = "PRMT R4, R3, 0x1010, R9", "STS [R0], R4"

    def found(*instructions):
        return stores_of_unwritten_bytes("".join(f"/*0000*/ {each} ;\n" for each in instructions))

    assert not found(load, cast, use, store)
    assert found(load, use, cast, store)
