"""Replaces two defaults of our libraries that hold on one machine, and fail on several. A user's own setting wins."""

import os
import socket
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from recbench.errors import UsageError
from recbench.supervisor.cluster import Cluster, gatherer
from recbench.user_cache import cache_dir

_INTERFACE = "GLOO_SOCKET_IFNAME"
_ANY_PORT = 9


@contextmanager
def node_defaults(cluster: Cluster) -> Iterator[None]:
    """Every rank makes its process group within this, as that shares the store through which they have met here."""
    gather = gatherer(cluster, "Start the same command on every node, and check MASTER_ADDR and MASTER_PORT.")
    _choose_interface(cluster, gather)
    keep_compiled_kernels_apart()
    yield


def _choose_interface(cluster: Cluster, gather: Callable[[Any], list[Any]]) -> None:
    """Gloo would listen at the address of the host's name, which is often loopback."""
    gather(None)  # The first node's name may not resolve until it is up.
    *_, last = gather(own := _address_towards(cluster.address))
    if os.environ.get(_INTERFACE):
        return
    if cluster.rank < cluster.ranks_per_node and last:  # Its own name may be loopback here, so take the route back.
        own = _address_towards(last)
    names = {each.address.partition("%")[0]: name for name, held in psutil.net_if_addrs().items() for each in held}
    if own not in names:
        raise UsageError(f"No interface of {socket.gethostname()} was found to reach the others. Set {_INTERFACE}.")
    os.environ[_INTERFACE] = names[own]


def _address_towards(host: str) -> str | None:
    """The one of ours that the kernel would send from. Connecting a UDP socket sends nothing."""
    with suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(host, _ANY_PORT, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(address)
                return probe.getsockname()[0]
    return None


def keep_compiled_kernels_apart() -> None:
    """Triton's cache is in the home folder and takes no lock, so nodes that share it break each other's files."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):  # torch itself sets it to that.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(_node_folder() / "inductor")
    if not (os.environ.get("TRITON_CACHE_DIR") or os.environ.get("TRITON_HOME")):
        os.environ["TRITON_CACHE_DIR"] = str(_node_folder() / "triton")


def _node_folder() -> Path:
    """Named for the host, as TMPDIR may be shared too. Code is loaded from it, so nobody else may write there."""
    folder = Path(tempfile.gettempdir(), f"recbench-{os.getuid()}-{socket.gethostname()}")
    with suppress(OSError):
        folder.mkdir(0o700, exist_ok=True)
        found = folder.lstat()
        private = found.st_uid == os.getuid() and not found.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        if private and not os.statvfs(folder).f_flag & os.ST_NOEXEC:
            return folder
    return cache_dir() / "compiled" / socket.gethostname()
