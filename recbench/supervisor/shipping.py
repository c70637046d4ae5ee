"""Copies a rank's files into rank 0's spool as they grow. The sender names a kind of file, never a path."""

import shutil
from pathlib import Path

from recbench.supervisor.link import MOST_BYTES, Link, Message
from recbench.tracking.disk import explaining_full_disk
from recbench.tracking.spool import Spool

FILE = "file"


class FileSender:
    def __init__(self, spool: Spool, rank: int, link: Link) -> None:
        self._files, self._link = _files(spool, rank), link
        self._sent = dict.fromkeys(self._files, 0)

    def ship(self) -> None:
        for kind, path in self._files.items():
            if not path.exists():
                continue
            with path.open("rb") as file:
                file.seek(self._sent[kind])
                while data := file.read(MOST_BYTES):
                    self._link.send(FILE, [kind, self._sent[kind]], data)
                    self._sent[kind] += len(data)


def store_part(spool: Spool, rank: int, message: Message) -> None:
    """A part that does not follow on from the file's end is dropped, as one that is sent twice would be."""
    kind, position = message.body
    if path := _files(spool, rank).get(kind):
        with explaining_full_disk(path):
            path.parent.mkdir(exist_ok=True)
            with path.open("ab") as file:
                if file.tell() == position:
                    file.write(message.data)


def merge_rank_files(part: Spool, whole: Spool, rank: int) -> None:
    """What a dead rank had not sent yet, if its spool lies beside rank 0's."""
    for theirs, ours in zip(_files(part, rank).values(), _files(whole, rank).values(), strict=True):
        if theirs.exists() and (not ours.exists() or theirs.stat().st_size > ours.stat().st_size):
            ours.parent.mkdir(exist_ok=True)
            shutil.move(theirs, ours)


def _files(spool: Spool, rank: int) -> dict[str, Path]:
    return {
        "steps": spool.steps_file(rank),
        "held": spool.held_steps_file(rank),
        "log": spool.log_file(rank),
        "trace": spool.trace_file(rank),
        "memory": spool.memory_file(rank),
    }
