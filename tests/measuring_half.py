"""What has to work, and what has to be said, where only the measuring half and torch are installed.

`run` takes the arguments of that environment's `python` and the exit status to expect, and gives stdout and stderr.
"""

import json
from pathlib import Path

import yaml

# It sets the clock forward in each step. That takes no time, and is far above any machine's noise.
LOOP = """
import sys, time
import torch
from recbench import Recorder

name, seconds = sys.argv[1], float(sys.argv[2])
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
with Recorder(experiment="mine", run_name=name) as recorder:
    for batch in recorder.batches(torch.ones(12, 8, 4)):
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        time.perf_counter = lambda clock=time.perf_counter: clock() + seconds
        recorder.step(samples=len(batch), loss=loss)
"""


def check_a_plain_loop_is_recorded_and_compared(run):
    Path("loop.py").write_text(LOOP)
    run("loop.py", "before", "1000")
    run("loop.py", "after", "3000")
    printed = run("-m", "recbench", "compare", "mine/before", "mine/after", "--json")[0]
    (comparison,) = json.loads(printed)["comparisons"]
    assert round(comparison["ratio"], 1) == 3
    run("-m", "recbench", "compare", "mine/before", "mine/after", "--html=report.html")
    assert "image/svg" in Path("report.html").read_text()
    assert "after" in run("-m", "recbench", "explain", "mine/after")[0]
    assert "before" in run("-m", "recbench", "runs", "mine")[0]
    assert "nothing to upload" in run("-m", "recbench", "sync")[0]


def check_a_command_is_run_and_judged(run):
    Path("loop.py").write_text(LOOP)
    python = run("-c", "import sys; print(sys.executable)")[0].strip()
    variants = {"before": {"seconds": 1000}, "after": {"seconds": 3000}}
    study = {"command": [python, "loop.py", "unused", "{seconds}"], "repeats": 2, "variants": variants}
    Path("study.yaml").write_text(yaml.safe_dump(study, sort_keys=False))
    assert "1 slower" in run("-m", "recbench", "run", "study.yaml")[0]
