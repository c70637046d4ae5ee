"""A rank's handle on its watcher: the process that takes its files to rank 0, and there has them uploaded."""

import json
import os
import secrets
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import asdict

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from recbench.monitor.witness import answer_questions, hang_timeout
from recbench.supervisor import sidecar
from recbench.supervisor.link import listen, node_timeout
from recbench.tracking.spool import Spool
from recbench.tracking.uploader import helper_variables


class Watched:
    def __init__(self, trainer: Trainer, spool: Spool, uri: str, ends_job: bool) -> None:
        """Every rank must call this. With `ends_job`, any rank's failure ends this process."""
        node_timeout()  # A bad setting is refused here, where it can be raised.
        self._ends_job, self._over = ends_job, False
        listener = listen(trainer.num_nodes) if trainer.is_global_zero else None
        port, token = trainer.strategy.broadcast((listener.getsockname()[1] if listener else 0, secrets.token_hex()))
        cluster = trainer.strategy.cluster_environment  # type: ignore[attr-defined]
        settings = sidecar.Settings(
            str(spool.path),
            uri,
            os.getpid(),
            trainer.global_rank,
            trainer.local_rank,
            trainer.world_size,
            cluster.main_address if trainer.num_nodes > 1 else "127.0.0.1",
            port,
            token,
            listener.fileno() if listener else None,
            ends_job,
            hang_timeout(trainer) if ends_job else None,
        )
        self._process = subprocess.Popen(
            [sys.executable, "-m", sidecar.__name__],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=helper_variables(),
            pass_fds=[listener.fileno()] if listener else [],
            start_new_session=True,  # Launchers signal a rank's whole process group.
        )
        if listener:
            listener.close()
        self._tell(json.dumps(asdict(settings)))  # Not as arguments, which other users can read.
        if ends_job:
            answer_questions(spool, trainer.global_rank)
            # Not a daemon: a rank that has failed stays until the rows are safe.
            threading.Thread(target=self._exit_when_told, name="recbench-exit").start()
            # Or Lightning would kill rank 0 as soon as another rank had died.
            getattr(trainer.strategy.launcher, "procs", []).clear()
            self.take_over_sigterm()

    def take_over_sigterm(self) -> None:
        """Lightning's handler starts a collective, which the other ranks do not expect."""
        if self._ends_job:
            signal.signal(signal.SIGTERM, self._on_sigterm)

    def finish(self, failed: bool) -> None:
        self._over = True
        if not (failed and self._ends_job):
            self._tell("")
            self._process.wait()

    def _tell(self, line: str) -> None:
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):  # It has ended, and said why.
            self._process.stdin.write(f"{line}\n".encode())

    def _on_sigterm(self, *_: object) -> None:
        if not self._over:
            raise SIGTERMException

    def _exit_when_told(self) -> None:
        """Without cleaning up, as other threads may be in collectives that will never end."""
        assert self._process.stdout is not None
        if exit_code := self._process.stdout.read(8):
            with suppress(OSError, ValueError):
                sys.stdout.flush()
            os._exit(int(exit_code))
