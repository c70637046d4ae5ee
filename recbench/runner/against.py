"""`run --against`: each variant twice, as the working tree has it and as a commit had it."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from recbench.errors import UsageError
from recbench.records import SHORT_COMMIT, StudyTag, at_commit
from recbench.runner.checkouts import Repository, ScratchClone, Tree
from recbench.runner.config import Config
from recbench.runner.experiment import Experiment, Resources, Size, load
from recbench.runner.forkserver_client import PythonEnv
from recbench.runner.resolve import Machine, Options, Resolved, ResolvedVariant, resolve


@dataclass(frozen=True)
class _MachineOf:
    """Asks the servers that will do the tree's runs, as each takes seconds to start."""

    tree: Tree
    machine: Machine

    def size(self, env: PythonEnv, asked: Size | None) -> Size:
        return self.machine.size(self.tree.env(env), asked)

    def resources(self, env: PythonEnv, config: Config) -> Resources:
        return self.machine.resources(self.tree.env(env), config)


@dataclass(frozen=True)
class Against:
    repository: Repository
    commit: str
    theirs: Tree
    file: Path
    """The experiment's, in the working tree."""

    @property
    def ours(self) -> Tree:
        return Tree(self.repository.root, self.repository.root)

    @property
    def short(self) -> str:
        return self.commit[:SHORT_COMMIT]

    def resolve(self, experiment: Experiment, names: list[str], options: Options, machine: Machine) -> Resolved:
        """The working tree's side."""
        return resolve(experiment, names, options, _MachineOf(self.ours, machine))

    def add_to(self, resolved: Resolved, options: Options, machine: Machine) -> Resolved:
        """Each variant, after its like at the commit. Both are placed alike, so that only their code differs."""
        notes: list[str] = []
        unplaced = self._as_it_was(resolved, options, machine, notes)
        notes += self._lacking_paths(unplaced)
        earlier = {each.name: each for each in self.theirs.place(unplaced)}
        marks = {StudyTag.AGAINST: self.commit, "git.commit": self.commit, "git.dirty": "False"}
        variants = []
        for variant in self.ours.place(resolved.variants):
            if old := earlier.get(variant.name):
                tags = old.tags | marks | {StudyTag.THRESHOLD: variant.tags[StudyTag.THRESHOLD]}
                variants += [replace(old, name=at_commit(old.name, self.commit), run_name=old.name, tags=tags), variant]
            else:
                variants.append(replace(variant, tags=variant.tags | {StudyTag.NEW_SINCE: self.commit}))
        if self.repository.is_unchanged_from(self.commit):
            notes.append(f"No tracked file differs from {self.short}'s, so the same code runs on both sides.")
        return replace(resolved, variants=variants, warnings=resolved.warnings + notes)

    def _lacking_paths(self, variants: list[ResolvedVariant]) -> Iterator[str]:
        """Python would pass over them, and might import an installed copy."""
        for variant in variants:
            for path in variant.env.own_paths():
                if path.is_relative_to(self.ours.folder) and not self.theirs.has(path):
                    yield f"{self.short} has no {path.relative_to(self.ours.folder)}, so its PYTHONPATH lacks that."

    def _as_it_was(self, ours: Resolved, options: Options, machine: Machine, notes: list[str]) -> list[ResolvedVariant]:
        """By the commit's own experiment file, since a change to that is a change too."""
        file, root = self.file.resolve(), self.ours.folder
        if not file.is_relative_to(root):
            notes.append(f"{file} is not in the repository, so the sides differ only in what they use from {root}.")
            return ours.variants
        if not (old_file := self.theirs.folder / file.relative_to(root)).is_file():
            notes.append(f"{self.short} has no {file.relative_to(root)}, so both sides use the working tree's.")
            return ours.variants
        try:
            experiment = load(old_file)
            if not (names := [each.name for each in ours.variants if each.name in experiment.variants]):
                known = ", ".join(experiment.variants)
                raise UsageError(f"{self.file} had only other variants ({known}), so there is nothing to compare.")
            return resolve(
                experiment, names, replace(options, size=ours.size), _MachineOf(self.theirs, machine)
            ).variants
        except UsageError as error:
            words = str(error).replace(f"{self.theirs.folder}/", "")
            raise type(error)(f"At {self.short}: {words}") from None


@contextmanager
def checked_out(revision: str, file: Path) -> Iterator[Against]:
    repository = Repository(Path(), "--against needs one.")
    commit = repository.commit("--against", revision)
    with tempfile.TemporaryDirectory(prefix="recbench-") as folder:
        theirs = ScratchClone(repository, Path(folder), commit).check_out(commit)
        yield Against(repository, commit, theirs, file)
