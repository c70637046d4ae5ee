"""A scratch copy of a user's repository, in which `git bisect` runs. Nothing is written to the user's own."""

import os
import shutil
import subprocess
from pathlib import Path
from typing import Literal

from recbench.errors import UsageError

Mark = Literal["good", "bad", "skip"]

_POINTS_ELSEWHERE = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")


def git(folder: Path, *arguments: str | Path) -> str:
    variables = {name: value for name, value in os.environ.items() if name not in _POINTS_ELSEWHERE}
    command = ["git", "-C", str(folder), "-c", f"core.hooksPath={os.devnull}", *map(str, arguments)]
    try:
        done = subprocess.run(command, env=variables, capture_output=True, text=True, errors="replace", check=True)
    except FileNotFoundError:
        raise UsageError("git is not installed.") from None
    except subprocess.CalledProcessError as error:
        raise UsageError(f"git {arguments[0]} failed in {folder}: {error.stderr.strip()}") from None
    return done.stdout.strip()


class Span:
    """The commits between a good one and a bad one."""

    def __init__(self, folder: Path, good: str, bad: str) -> None:
        try:
            self.root = Path(git(folder, "rev-parse", "--show-toplevel"))
        except UsageError as error:
            raise UsageError(f"{folder.absolute()} is not in a git checkout. Name one with --repo. {error}") from None
        self.good, self.bad = self._resolve("--good", good), self._resolve("--bad", bad)
        if self.good == self.bad or git(self.root, "rev-list", "-1", self.good, f"^{self.bad}"):
            raise UsageError(f"--good must be an ancestor of --bad, but {good} is not one of {bad}.")

    def describe(self, commit: str) -> str:
        return git(self.root, "log", "-1", "--no-show-signature", "--format=%H %s", commit)

    def _resolve(self, flag: str, revision: str) -> str:
        try:
            return git(self.root, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
        except UsageError:
            raise UsageError(f"{flag} {revision} is not a commit of {self.root}.") from None


class Scratch:
    def __init__(self, span: Span, folder: Path) -> None:
        self._folder, self._clone = folder, folder / "clone"
        self._good, self._bad, self._skipped = [span.good], span.bad, set[str]()
        # It borrows the objects. A worktree of the user's own repository would outlive a kill.
        git(folder, "init", f"--object-format={git(span.root, 'rev-parse', '--show-object-format')}", self._clone)
        source, own = span.root / git(span.root, "rev-parse", "--git-common-dir"), self._clone / ".git"
        (own / "objects/info/alternates").write_bytes(bytes(source / "objects") + b"\n")
        if (source / "shallow").exists():
            shutil.copy(source / "shallow", own)
        git(self._clone, "update-ref", "--no-deref", "HEAD", span.bad)
        git(self._clone, "bisect", "start", "--no-checkout", span.bad, span.good)

    def check_out(self, commit: str) -> Path:
        try:
            git(self._clone, "worktree", "add", "--quiet", "--detach", self._folder / commit, commit)
        except UsageError as error:
            raise UsageError(f"{error}\nA partial clone lacks old commits' files: bisect in a full one.") from None
        return self._folder / commit

    def remove(self, worktree: Path) -> None:
        git(self._clone, "worktree", "remove", "--force", worktree)

    def suspects(self) -> list[str]:
        """The commits that may be the first bad one, oldest first."""
        return git(self._clone, "rev-list", "--reverse", "--topo-order", self._bad, "--not", *self._good).split()

    def next_commit(self) -> str | None:
        return git(self._clone, "rev-parse", "BISECT_HEAD") if self._untested() else None

    def mark(self, commit: str, mark: Mark) -> None:
        if mark == "good":
            self._good.append(commit)
        elif mark == "bad":
            self._bad = commit
        else:
            self._skipped.add(commit)
        if self._untested():  # Otherwise git has nothing to choose, and says so by failing.
            git(self._clone, "bisect", mark, commit)

    def _untested(self) -> set[str]:
        return set(self.suspects()) - self._skipped - {self._bad}
