"""Refreshes the recorded runs that the tests of `explain` replay. Traces are cut down.

python tests/record_samples.py gpu   # recorded/, from the latest `recbench run regressions` on a GPU
python tests/record_samples.py nccl  # recorded/nccl/, by running test_nccl.py's experiment of slow ranks on a GPU
python tests/record_samples.py cpu   # recorded/cpu/, by training the cases of planted.py. Use a quiet machine.
python tests/record_samples.py breakdown  # recorded/breakdown/, by running all of PROFILED on a GPU, or those named
"""

import contextlib
import gzip
import json
import math
import sys
import tempfile
from pathlib import Path

import planted
import test_nccl
import torch
from helpers import recbench
from launching import write

from recbench.analysis.selection import select, select_study
from recbench.tracking.catalog import Catalog
from recbench.tracking.location import tracking_uri
from recbench.tracking.traces import ANNOTATION, STEP_PREFIX, trace_name

FOLDER = Path(__file__).absolute().parent / "recorded"
ON_ONE_RANK = ("healthy", "again", "kernel", "compiling", "data_wait", "gc", "recompile", "memory_growth")
KINDS = ("user_annotation", "cuda_runtime", "cuda_driver", "kernel", "gpu_memcpy", "gpu_memset")
OPERATORS = {"aten::item": 0, "aten::sort": 0, "aten::to": 30, "aten::empty": 30}  # Kept if over these microseconds.
WITH_ARGS = (*KINDS, "cpu_op", ANNOTATION)
READ_ARGS = ("correlation", "bytes", "Sequence number", "Input Dims", "Input Strides", "Input type", "Concrete Inputs")
PROFILED = {"hstu": ("hstu", "base"), "dlrm": ("dlrm", "base"), "kvzch": ("kvzch", "kvzch-prefetch")}
PROFILED |= {"torchrec": ("torchrec.yaml", "plain"), "dlrm-ladder": ("dlrm-ladder", "lean-sparse")}


def cut_down(content, kinds, read=("correlation",), digits=1):
    """Without flows and unread arguments, and with nothing that names the machine."""
    spans = [event for event in content["traceEvents"] if event["ph"] == "X"]
    kept = [
        event
        for event in spans
        if event["cat"] in (*kinds, "python_line", "allocator") or event["dur"] > OPERATORS.get(event["name"], math.inf)
    ]
    origin = min(event["ts"] for event in kept)
    events = [
        {"ph": "X", "cat": event["cat"], "name": event["name"][:160], "pid": 0, "tid": event["tid"]}
        | {"ts": round(event["ts"] - origin, digits), "dur": round(event["dur"], digits)}
        | {
            "args": {
                key: each for key, each in event.get("args", {}).items() if key in read or event["cat"] == ANNOTATION
            }
        }
        for event in kept
    ]
    return {"traceEvents": events, "recbench": content["recbench"]}


def save(experiment, folder, kinds):
    """One run of each variant."""
    folder.mkdir(exist_ok=True)
    for variant in select_study(Catalog(tracking_uri()), experiment):
        run = variant.usable[0]
        run.rows.drop(columns="end_time").to_csv(folder / f"{variant.name}.csv", index=False, float_format="%.5g")
        for rank in run.traces[0]:
            trace = cut_down(json.loads(gzip.decompress(run.artifacts.fetch(trace_name(rank)).read_bytes())), kinds)
            name = f"{variant.name}.rank{rank}" if rank else variant.name
            (folder / f"{name}.trace.json.gz").write_bytes(gzip.compress(json.dumps(trace).encode(), mtime=0))


def save_breakdown(name, run):
    """The last whole step but one, with all that the breakdown reads of it."""
    (folder := FOLDER / "breakdown" / name).mkdir(parents=True, exist_ok=True)
    content = json.loads(gzip.decompress(run.artifacts.fetch(trace_name(0)).read_bytes()))
    trace = run.traces[0][0]
    step = trace.steps.index[-2]
    spans = [event for event in content["traceEvents"] if event["ph"] == "X" and event["cat"] in WITH_ARGS]
    whole = next(event for event in spans if event["name"] == f"{STEP_PREFIX}{step}")
    launches = {
        event["args"].get("correlation") for event in spans if event["cat"] in KINDS[1:3] and within(event, whole)
    }
    events = [
        event
        for event in spans
        if (event["args"]["correlation"] in launches if event["cat"] in KINDS[3:] else within(event, whole))
    ]
    cut = cut_down({"traceEvents": events, "recbench": content["recbench"]}, WITH_ARGS, READ_ARGS, digits=3)
    (folder / "trace.json.gz").write_bytes(gzip.compress(json.dumps(cut).encode(), mtime=0))
    rows = run.rows[["step", "rank", "warmup", "traced"]].join(
        run.rows.filter(regex="^(?!table/).*(_ms|_gib|_mhz|flops)$")
    )
    rows.to_csv(folder / "steps.csv", index=False, float_format="%.5g")
    (folder / "ceilings.json").write_text(json.dumps(run.json("ceilings")))


def within(event, span):
    return span["ts"] <= event["ts"] < span["ts"] + span["dur"]


def record_breakdowns():
    example = FOLDER.parent.parent / "examples"
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        command = [sys.executable, str(example / "torchrec_dlrm.py")]
        write("torchrec.yaml", {"command": command, "variants": {"plain": {}}})
        for name, (experiment, variant) in PROFILED.items():
            if name not in (sys.argv[2:] or PROFILED):
                continue
            recbench("run", experiment, f"--variant={variant}", "--repeats=1", "--profile")
            save_breakdown(name, select(Catalog(tracking_uri()), f"{name}/{variant}").usable[0])


def record_on_cpu():
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name in ON_ONE_RANK:
            planted.on_one_rank(name)
        planted.launch_two_ranks("cpu")
        save("planted", FOLDER / "cpu", (*KINDS, "cpu_op"))  # On a CPU, operators stand in for kernels.


def record_over_nccl():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        recbench("run", write("nccl.yaml", test_nccl.stragglers()))
        save("nccl", FOLDER / "nccl", KINDS)


if __name__ == "__main__":
    recorders = {"nccl": record_over_nccl, "cpu": record_on_cpu, "breakdown": record_breakdowns}
    (recorders | {"gpu": lambda: save("regressions", FOLDER, KINDS)})[sys.argv[1]]()
