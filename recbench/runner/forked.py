"""The ranks of one run that a server has forked, as a watch sees them."""

import signal
from collections.abc import Callable
from pathlib import Path

from recbench.runner.processes import Server
from recbench.tracking.ranks.failures import State
from recbench.tracking.ranks.probe import RankProbe
from recbench.tracking.spool import Spool


class ForkedRanks:
    def __init__(
        self,
        server: Server,
        config_file: Path,
        spool: Spool,
        variables: dict[int, dict[str, str]],
        hang_timeout: float | None,
        on_poll: Callable[[], None],
    ) -> None:
        self._server, self._on_poll = server, on_poll
        self._probes = {rank: RankProbe(spool, rank, hang_timeout) for rank in variables}
        server.start(config_file, spool, list(variables.values()))

    def states(self) -> dict[int, State]:
        self._on_poll()
        codes = zip(self._probes.items(), self._server.exit_codes(), strict=True)
        return {rank: probe.state(code == 0, _death(code) if code else None) for (rank, probe), code in codes}

    def stop(self) -> None:
        self._server.stop()


def _death(code: int) -> str:
    if code > 0:
        return f"exited with {code}."
    return f"was killed by {next((each.name for each in signal.Signals if each == -code), f'signal {-code}')}."
