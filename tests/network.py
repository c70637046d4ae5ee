"""Two nodes on one machine: network namespaces that a veth pair joins, and that reach nothing else."""

import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

INTERFACE = "eth0"


@dataclass(frozen=True)
class Node:
    namespace: str
    address: str
    folder: Path

    def start(self, job, command, **variables):
        job.start(self.inside(command), self.folder, **variables)

    def inside(self, command):
        return ["ip", "netns", "exec", self.namespace, *command]

    def unplug(self):
        _ip("-n", self.namespace, "link", "set", INTERFACE, "down")

    def plug_in(self):
        _ip("-n", self.namespace, "link", "set", INTERFACE, "up")


@contextmanager
def two_nodes(folder):
    if not shutil.which("ip"):
        pytest.skip("needs iproute2")
    nodes = [Node(f"recbench-{os.getpid()}-{n}", f"10.77.0.{n + 1}", folder / f"node{n}") for n in range(2)]
    with ExitStack() as made:
        try:
            for node in nodes:
                _ip("netns", "add", node.namespace)
                made.callback(_ip, "netns", "delete", node.namespace)
            first, second = ([INTERFACE, "netns", node.namespace] for node in nodes)
            _ip("link", "add", *first, "type", "veth", "peer", "name", *second)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make network namespaces: {error.stderr}")
        for node in nodes:
            node.folder.mkdir()
            _ip("-n", node.namespace, "address", "add", f"{node.address}/24", "dev", INTERFACE)
            _ip("-n", node.namespace, "link", "set", "lo", "up")
            node.plug_in()
        yield nodes


def _ip(*args):
    subprocess.run(["ip", *args], check=True, capture_output=True, text=True)
