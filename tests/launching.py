"""Starts jobs as launchers do, and finds what they leave behind."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import yaml
from helpers import child_environment

from recbench.runner import experiment

RECBENCH = [sys.executable, "-m", "recbench"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
BATCHES = 8


def config(**overrides):
    short = {"trainer": {"accelerator": "cpu", "devices": "auto"}}
    short |= {"data": {"batches": BATCHES, "batch_size": 8, "eval_batches": 0}, "perf.warmup_steps": 1}
    return experiment.load(experiment.find("smoke")).config("dlrm", "small", [short, overrides])


def mishap(how, **settings):
    return {"trainer.callbacks": [{"class_path": "mishaps.Mishap", "init_args": {"how": how, **settings}}]}


def strategy(name="recbench.training.ShardedStrategy", **settings):
    return {"trainer.strategy": {"class_path": name, "init_args": settings}}


def write(path, content):
    Path(path).write_text(yaml.safe_dump(content, sort_keys=False))
    return Path(path).name


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def srun_variables(rank, nodes, tasks_per_node, first_node, port):
    numbers = {"PROCID": rank, "LOCALID": rank % tasks_per_node, "NODEID": rank // tasks_per_node, "JOB_ID": 7}
    numbers |= {"STEP_ID": 0, "STEP_NUM_NODES": nodes, "STEP_NODELIST": f"{first_node},other[1-3]"}
    numbers |= dict.fromkeys(("NTASKS", "STEP_NUM_TASKS"), nodes * tasks_per_node)
    numbers |= {"STEP_TASKS_PER_NODE": f"{tasks_per_node}(x{nodes})"}
    return {f"SLURM_{name}": str(value) for name, value in numbers.items()} | {"MASTER_PORT": str(port)}


def wait_until(condition, explain=lambda: "it never happened"):
    """The limit is only for a test that fails."""
    deadline = time.monotonic() + 300
    while not (result := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.1)
    return result


class Job:
    """Its processes, however deep or orphaned, are known by a variable that they inherit."""

    def __init__(self):
        self._mark = {"RECBENCH_TEST_JOB": f"{os.getpid()}-{time.time_ns()}"}
        self._started = []

    def start(self, command, folder=".", **variables):
        output = tempfile.TemporaryFile("w+")  # noqa: SIM115  Not a pipe, which would wait for what is left behind.
        environment = child_environment() | self._mark | variables
        process = subprocess.Popen(list(map(str, command)), cwd=folder, env=environment, stdout=output, stderr=output)
        self._started.append((process, output))

    def wait(self):
        """Each command's exit status and output. All their processes must then end by themselves."""
        codes = [process.wait(300) for process, _ in self._started]
        wait_until(
            lambda: not self.processes(), lambda: ([each.cmdline() for each in self.processes()], self.outputs())
        )
        return codes, self.outputs()

    def outputs(self):
        return [os.pread(output.fileno(), 2**24, 0).decode() for _, output in self._started]

    def processes(self):
        found = psutil.process_iter(["environ"])
        return [process for process in found if self._mark.items() <= (process.info["environ"] or {}).items()]

    def close(self):
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for process, output in self._started:
            process.wait()
            output.close()


@contextmanager
def job():
    started = Job()
    try:
        yield started
    finally:
        started.close()


def run_alone(*command, **variables):
    with job() as alone:
        alone.start(command, **variables)
        (code,), (output,) = alone.wait()
    return code, output


def rows_by_rank(rows):
    return rows.groupby("rank").size().tolist()
