"""The commits that runs were made at, and what a git repository knows of them."""

import os
import re
import subprocess
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from recbench.credentials import hide
from recbench.errors import UsageError
from recbench.records import SHORT_COMMIT

if TYPE_CHECKING:
    from recbench.tracking.runs import Run

COMMIT_TAG = "git.commit"
POINTS_ELSEWHERE = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")


def commit_of(run: "Run") -> str | None:
    return run.tags.get(COMMIT_TAG) or None


def is_dirty(run: "Run") -> bool:
    return run.tags.get("git.dirty", "").lower() == "true"


def short(commit: str) -> str:
    return commit[:SHORT_COMMIT]


def git(folder: Path, *arguments: str | Path, given: str = "") -> str:
    """Runs no hook, and refreshes no index."""
    variables = {name: value for name, value in os.environ.items() if name not in POINTS_ELSEWHERE}
    # A partial clone would fetch each commit that it lacks. And `problem` reads git's English.
    variables |= {"GIT_OPTIONAL_LOCKS": "0", "GIT_NO_LAZY_FETCH": "1", "LC_ALL": "C"}
    command = ["git", "-C", str(folder), "-c", f"core.hooksPath={os.devnull}", *map(str, arguments)]
    try:
        done = subprocess.run(command, input=given.encode(), env=variables, capture_output=True, check=True)
    except FileNotFoundError:
        raise UsageError("git is not installed.") from None
    except subprocess.CalledProcessError as error:
        words = error.stderr.decode(errors="replace").strip()
        raise UsageError(f"git {arguments[0]} failed in {folder}: {words}") from None
    return os.fsdecode(done.stdout).strip()


class CommitGraph:
    def __init__(self, folder: Path | None = None) -> None:
        self.folder = (folder or Path()).absolute()

    @cached_property
    def problem(self) -> str | None:
        """Why it cannot be read, as a sentence."""
        try:
            git(self.folder, "rev-parse", "--git-dir")
        except UsageError as error:
            return f"{self.folder} is in no git repository." if "not a git repository" in str(error) else str(error)
        return None

    def commit(self, revision: str) -> str | None:
        """The full hash, if the repository has it."""
        with suppress(UsageError):
            found = git(self.folder, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
            return found if found.isalnum() else None  # Git takes ^REV too.
        return None

    def digits(self, revision: str) -> str:
        """Its full hash or, where git does not know it, the start of one that it is."""
        if known := self.commit(revision):
            return known
        if re.fullmatch(r"[0-9a-fA-F]{4,64}", revision):
            return revision.lower()
        problem = self.problem or f"The repository in {self.folder} has no such commit."
        raise UsageError(f"Cannot tell which commit {revision!r} is. {problem} A hash needs no repository.")

    def full_hashes(self, commits: Collection[str]) -> dict[str, str]:
        """Of those that the repository has."""
        asked = [] if self.problem else [commit for commit in commits if commit.isalnum()]
        lines = "".join(f"{commit}\n" for commit in asked)
        answers = git(self.folder, "cat-file", "--batch-check", given=lines).splitlines() if asked else []
        found = {commit: answer.split() for commit, answer in zip(asked, answers, strict=True)}
        return {commit: full for commit, (full, kind, *_) in found.items() if kind == "commit"}

    def line_through(self, commits: Collection[str], tip: str) -> list[str]:
        """The most of `commits` that lie on one line of descent to `tip`, oldest first.

        Two branches each lack the other's changes, so going back and forth between them would look like changes.
        """
        counts: dict[str, int] = {}
        before: dict[str, str | None] = {}
        for line in git(self.folder, "rev-list", "--topo-order", "--reverse", "--parents", tip, "--").splitlines():
            commit, *parents = line.split()
            before[commit] = parent = max(parents, key=lambda each: counts.get(each, 0), default=None)
            counts[commit] = counts.get(parent or "", 0) + (commit in commits)
        found, at = [], tip
        while at in before:
            found.append(at)
            at = before[at] or ""
        return [commit for commit in reversed(found) if commit in commits]

    def count_between(self, earlier: str, later: str) -> int:
        """How many commits `later` has that `earlier` lacks, itself among them."""
        return int(git(self.folder, "rev-list", "--count", later, f"^{earlier}", "--"))

    def subject(self, commit: str) -> str:
        subject = git(self.folder, "log", "-1", "--no-show-signature", "--format=%s", commit, "--")
        return hide(os.fsencode(subject).decode(errors="replace"))
