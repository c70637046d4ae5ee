"""A process that tests/warm.py forks cannot be told from a cold one in what the tests rely on."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
import warm

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, all processes start cold")

SCRIPT = """
import json, os, signal, subprocess, sys
import psutil

if sys.argv[1] == "parent":
    sys.exit(subprocess.call([sys.executable, "-m", "script", "child"], close_fds=False) + 1)
me = psutil.Process()
seen = {
    "argv": sys.argv, "path": sys.path[:3], "name": __name__, "file": __file__, "folder": os.getcwd(), "input": input(),
    "marks": [os.environ["MARK"], me.environ()["MARK"]], "command": list(filter(None, me.cmdline())),
    "parent": me.parent().cmdline()[1:3], "session": os.getsid(0) == os.getpgrp() == os.getppid(),
    "signals": [str(signal.getsignal(number)) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGPIPE)],
}
print(json.dumps([seen, "torch" in sys.modules]))
sys.exit(3)
"""


def test_a_grandchild_sees_the_same_warm_and_cold():
    Path("folder").mkdir()
    Path("folder/script.py").write_text(SCRIPT)

    def start(**variables):
        command, variables = [sys.executable, "script.py", "parent"], os.environ | {"MARK": "a=b"} | variables
        pipes = {"input": "a line\n", "capture_output": True, "text": True}
        done = subprocess.run(command, cwd="folder", env=variables, start_new_session=True, **pipes)
        assert done.returncode == 4, done.stderr
        return json.loads(done.stdout)

    (forked, forked_has_torch), (cold, cold_has_torch) = start(), start(**{warm.COLD: "1"})
    assert forked_has_torch
    assert not cold_has_torch
    assert forked == cold


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_it_and_its_zygote(number):
    Path("script.py").write_text("import time; print(flush=True); time.sleep(600)")
    with subprocess.Popen([sys.executable, "script.py"], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        zygotes = psutil.Process(process.pid).children()
        process.send_signal(number)
    assert process.returncode == -number
    assert len(zygotes) == 1
    assert not psutil.wait_procs(zygotes, timeout=120)[1]
