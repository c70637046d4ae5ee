"""Triton's kernels without a GPU: they run in its interpreter, and are compiled for an H100."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from helpers import ROOT, child_environment

KERNEL_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def poisoned_memory():
    """Fills every torch.empty with NaN, which exposes elements that a kernel never wrote."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def quick_interpreter(monkeypatch):
    """Spares Triton's interpreter two chores that take most of its time, and that change no result."""
    if KERNEL_DEVICE == "cuda":
        return
    from triton.runtime import interpreter

    # It tests each integer operation for overflow, and drops the answer unless `debug` is set.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=builder.options.debug))

    # It patches the whole language anew for each call within a kernel. Once for each module and launch is enough.
    patched = set()
    launch, call = interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.__call__

    def launch_afresh(executor, *args, **kwargs):
        patched.clear()
        return launch(executor, *args, **kwargs)

    def call_patching_once(function, *args, **kwargs):
        if function.fn.__module__ in patched:
            return function.rewrite()(*args, **kwargs)
        patched.add(function.fn.__module__)
        return call(function, *args, **kwargs)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call_patching_once)


def compile_for_an_h100(kind):
    """The names of the kernels that `compile_job.py` compiled. Triton's cache spares those that have not changed."""
    command = [sys.executable, ROOT / "tests/compile_job.py", kind]
    job = subprocess.run(command, env=child_environment() | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert job.returncode == 0, job.stderr[-3000:]
    return set(job.stdout.split())


@pytest.fixture
def interpreted_fp8(monkeypatch):
    """The interpreter's own casts to FP8 lose the carry of their rounding, and do not saturate. A GPU's do both."""
    if KERNEL_DEVICE == "cuda":
        return
    from triton.runtime import interpreter

    convert, formats = interpreter._convert_float, {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}

    def as_a_gpu_does(values, source, target, rounding):
        if (dtype := formats.get(target.name)) is None:
            return convert(values, source, target, rounding)
        most = torch.finfo(dtype).max
        return torch.tensor(values).clamp(-most, most).to(dtype).view(torch.uint8).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", as_a_gpu_does)
