"""Runs a variant on another commit's code, for `bisect` and `run --against`. Nothing is written to the user's git."""

import os
import re
import shutil
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from recbench.analysis.commits import POINTS_ELSEWHERE, git
from recbench.errors import UsageError
from recbench.runner import from_worktree
from recbench.runner.config import Config, merge
from recbench.runner.forkserver_client import PythonEnv
from recbench.runner.resolve import ResolvedVariant, names_files

_PLACEHOLDERS = (":!*.gitignore", ":!*.gitkeep", ":!*README*")  # All that git has of a folder of data.
_MOST_LINKS = 1000
_SCRIPTS = (".py", ".sh")
_CODE = (*_SCRIPTS, ".pyc", ".so")
_MARKS_AN_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")


class Repository:
    """The user's own, which is only read."""

    def __init__(self, folder: Path, advice: str) -> None:
        try:
            self.root = Path(git(folder, "rev-parse", "--show-toplevel")).resolve()
        except UsageError as error:
            raise UsageError(f"{folder.absolute()} is not in a git checkout. {advice} {error}") from None

    def commit(self, flag: str, revision: str) -> str:
        try:
            return git(self.root, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
        except UsageError:
            shallow = git(self.root, "rev-parse", "--is-shallow-repository") == "true"
            advice = " That is a shallow clone, so it may need `git fetch --unshallow`." * shallow
            raise UsageError(f"{flag} {revision} is not a commit of {self.root}.{advice}") from None

    def is_unchanged_from(self, commit: str) -> bool:
        """Whether the tracked files are as that commit has them. `git diff` would write to the index."""
        trees = git(self.root, "rev-parse", "HEAD^{tree}", f"{commit}^{{tree}}").split()
        return trees[0] == trees[1] and not git(self.root, "status", "--porcelain", "--untracked-files=no")

    def describe(self, commit: str) -> str:
        return git(self.root, "log", "-1", "--no-show-signature", "--format=%H %s", commit)


@dataclass(frozen=True)
class Tree:
    """The code that a variant runs on: the user's checkout as it is, or a commit's worktree in its place."""

    checkout: Path
    folder: Path
    hook: Path | None = None
    """Holds the `sitecustomize` that keeps a command from importing the checkout's code."""

    def place(self, variants: list[ResolvedVariant]) -> list[ResolvedVariant]:
        """All at once, and only once, as nothing may be written to a worktree that has its links."""
        placed = list(map(self._place, variants))
        if self.folder != self.checkout:
            for name in filter(None, git(self.checkout, "ls-files", "-z", "--others", "--directory").split("\0")):
                self._link(Path(name))
        return placed

    def env(self, env: PythonEnv, for_command: bool = False) -> PythonEnv:
        """What would be imported from the user's checkout comes from this tree, even if a copy of it is installed."""
        changes = dict(env.changes) | dict.fromkeys(POINTS_ELSEWHERE & os.environ.keys())
        changes["GIT_OPTIONAL_LOCKS"] = "0"  # Or the `git status` of a run's record would write to the index.
        own = env.own_paths()
        searched = [*own, env.folder.resolve(), *(Path(entry).resolve() for entry in sys.path)]
        environments = from_worktree.environments_in(self.checkout)
        inside = [
            path
            for path in searched
            if path.is_relative_to(self.checkout) and not any(map(path.is_relative_to, environments))
        ]
        start = env.folder.resolve()  # The commit may lack it.
        folder = self._moved(start) if start in inside and self._make_folder(self._moved(start)) else self.folder
        moved = [self._moved(path) for path in [*inside, self.checkout, self.checkout / "src"]]
        paths = [*filter(Path.is_dir, moved), *(path for path in own if path not in inside)]
        hook = [self.hook] if self.hook and for_command else []
        changes["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(map(str, [*hook, *paths])))
        return replace(
            env,
            changes=tuple(changes.items()),
            folder=folder,
            moved=() if self.folder == self.checkout else (self.checkout, self.folder),
        )

    def has(self, path: Path) -> bool:
        """Whether git tracks this tree's own of a path in the checkout."""
        return bool(git(self.folder, "ls-files", "--", f":(literal){path.relative_to(self.checkout)}", *_PLACEHOLDERS))

    def _moved(self, path: Path) -> Path:
        return self.folder / path.relative_to(self.checkout)

    def _place(self, variant: ResolvedVariant) -> ResolvedVariant:
        env, command = self.env(variant.env, bool(variant.command)), variant.command
        if command and self.folder != self.checkout:
            command = replace(command, arguments=list(map(self._argument, command.arguments)))
            with suppress(UsageError):  # The study's check reports it.
                program, *rest = command.located(env).arguments  # PATH may lead into the checkout too.
                command = replace(command, arguments=[self._argument(program), *rest])
        return replace(variant, env=env, command=command, config=_with_absolute_data(variant.config))

    def _argument(self, argument: str) -> str:
        """A path to what the commit has is to its own. One to anything else, such as data, stays what it was."""
        flag = found[0] if (found := re.match(r"[\w.+-]+=", argument)) else ""
        value = argument.removeprefix(flag)
        if not (("/" in value or "." in value) and os.path.exists(value)):  # noqa: PTH110  Path's raises on a long one.
            return argument
        # Its last part is not resolved, as a virtual environment's Python is a link.
        path = Path(value).resolve() if Path(value).is_dir() else Path(value).parent.resolve() / Path(value).name
        if path.is_relative_to(self.checkout) and not path.is_relative_to(self.folder):
            if self.has(path):
                path = self._moved(path)
            elif path.suffix in _SCRIPTS and self._make_folder(self._moved(path).parent):
                path = Path(shutil.copy(path, self._moved(path)))  # Where it lies, it would import the checkout's code.
        return f"{flag}{path}{'/' * value.endswith('/')}"

    def _link(self, name: Path) -> None:
        """Gives the commit an untracked file or folder, such as data. Never code, or what a tool could install into."""
        source, target = self.checkout / name, self.folder / name
        if name.suffix in _CODE or (source.is_dir() and name.name.startswith((".", "__pycache__"))):
            return
        with suppress(PermissionError):  # No run could read it either.
            inside = [child.name for child in source.iterdir()] if source.is_dir() else []
            if any(mark in inside for mark in _MARKS_AN_ENVIRONMENT) or self.folder.is_relative_to(source):
                return
            # A folder of links can be cleared, as one for output often is. A large one is taken for data.
            is_small = source.is_dir() and len(list(islice(source.rglob("*"), _MOST_LINKS))) < _MOST_LINKS
            if not source.is_symlink() and (
                is_small or target.is_dir() or any(each.endswith(_CODE) for each in inside)
            ):
                self._make_folder(target)
                for child in inside:
                    self._link(name / child)
            elif not os.path.lexists(target) and self._make_folder(target.parent):
                target.symlink_to(source)

    def _make_folder(self, folder: Path) -> bool:
        """Returns False if the commit has a file there, or a link that leads out of the worktree."""
        if folder.resolve().is_relative_to(self.folder):
            with suppress(FileExistsError, NotADirectoryError):
                folder.mkdir(parents=True, exist_ok=True)
                return True
        return False


class ScratchClone:
    """It borrows the user's objects. A worktree of the user's own repository would outlive a kill."""

    def __init__(self, repository: Repository, folder: Path, head: str) -> None:
        self._checkout, self._folder = repository.root, folder.resolve()
        self._clone = self._folder / "clone"
        git(folder, "init", f"--object-format={git(self._checkout, 'rev-parse', '--show-object-format')}", self._clone)
        source, own = self._checkout / git(self._checkout, "rev-parse", "--git-common-dir"), self._clone / ".git"
        (own / "objects/info/alternates").write_bytes(bytes(source / "objects") + b"\n")
        if (source / "shallow").exists():
            shutil.copy(source / "shallow", own)
        git(self._clone, "update-ref", "--no-deref", "HEAD", head)

    def check_out(self, commit: str) -> Tree:
        worktree, hook = self._folder / commit, self._folder / f"{commit}-hook"
        try:
            git(self._clone, "worktree", "add", "--quiet", "--detach", worktree, commit)
        except UsageError as error:
            raise UsageError(f"{error}\nA partial clone lacks old commits' files: use a full one.") from None
        hook.mkdir(exist_ok=True)
        call = f"FromWorktree({str(self._checkout)!a}, {str(worktree)!a}).as_sitecustomize()\n"
        (hook / "sitecustomize.py").write_text(Path(from_worktree.__file__).read_text() + call)
        return Tree(self._checkout, worktree, hook)

    def remove(self, tree: Tree) -> None:
        git(self._clone, "worktree", "remove", "--force", tree.folder)


def _with_absolute_data(config: Config) -> Config:
    """So that every commit trains on the same files."""
    data = config.get("data")
    settings = data.get("init_args", {}) if isinstance(data, dict) else {}
    paths = {f"data.{key}": _absolute(settings[key]) for key in ("path", "val_path", "test_path") if key in settings}
    return merge(config, paths) if paths else config


def _absolute(path: object) -> object:
    if isinstance(path, list):
        return list(map(_absolute, path))
    return str(Path(path).absolute()) if isinstance(path, str) and names_files(path) else path
