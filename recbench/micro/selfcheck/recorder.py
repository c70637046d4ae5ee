"""Measures what Recorder costs a step of a plain loop.

The cost is the mean step of a tiny model with the recorder, less that without. Nothing hides it, as such a step is
bound by the host. Short rounds alternate, so that drift in the machine's speed cancels out.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from statistics import median, quantiles

import torch
from torch import Tensor

from recbench.micro.timer import alternate
from recbench.monitor.recorder import Recorder
from recbench.supervisor.session import StudySession
from recbench.tracking.spool import Spool

_WARMUP_STEPS, _STEPS = 20, 200


class TinyLoop:
    def __init__(self, device: str, folder: str) -> None:
        self._uri = f"sqlite:///{folder}/mlflow.db"
        self._model = torch.nn.Linear(8, 1, device=device)
        self._optimizer = torch.optim.SGD(self._model.parameters(), lr=1e-6)
        self._batches = torch.randn(_WARMUP_STEPS + _STEPS + 1, 4, 8, device=device).unbind()

    def mean_step_us(self, recorded: bool = False, wrapped: bool = False, marked: bool = False) -> float:
        recorder, starts = Recorder(), []
        recorder.session = StudySession(Spool.new(self._uri))  # The upload is another process's work.
        with recorder if recorded else nullcontext():
            for batch in recorder.batches(self._batches) if wrapped else self._batches:
                starts.append(time.perf_counter())
                loss = self._marked_step(batch, recorder) if marked else self._step(batch)
                if recorded:
                    recorder.step(samples=4, loss=loss)
        return (starts[-1] - starts[_WARMUP_STEPS]) / _STEPS * 1e6

    def _step(self, batch: Tensor) -> Tensor:
        self._optimizer.zero_grad()
        loss = self._model(batch).sum()
        loss.backward()
        self._optimizer.step()
        return loss

    def _marked_step(self, batch: Tensor, recorder: Recorder) -> Tensor:
        self._optimizer.zero_grad()
        with recorder.phase("forward"):
            loss = self._model(batch).sum()
        with recorder.phase("backward"):
            loss.backward()
        with recorder.phase("optimizer"):
            self._optimizer.step()
        return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=40)
    args = parser.parse_args()
    torch.set_num_threads(1)

    with tempfile.TemporaryDirectory() as folder:
        loop = TinyLoop(args.device, folder)
        cases: dict[str, Callable[[], float]] = {
            "nothing": loop.mean_step_us,
            "step()": lambda: loop.mean_step_us(recorded=True),
            "step() and batches()": lambda: loop.mean_step_us(recorded=True, wrapped=True),
            "those and three phase()": lambda: loop.mean_step_us(recorded=True, wrapped=True, marked=True),
        }
        times = alternate(cases, args.rounds)

    nothing = times.pop("nothing")
    print(f"A step on {args.device} takes {median(nothing):,.0f} µs. What Recorder adds, as the median of the rounds:")
    for name, each in times.items():
        low, middle, high = quantiles(us - bare for us, bare in zip(each, nothing, strict=True))
        print(f"{name:26}{middle:6,.0f} µs  (quartiles {low:,.0f} and {high:,.0f})")


if __name__ == "__main__":
    main()
