"""Users' real histories, from a log of events: for retrieval, or with labels for ranking."""

import warnings
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import torch

from recbench.data.batch import Holdout, SequenceBatch, keyed_ids
from recbench.data.files import Categories, Histories, InteractionColumns, movielens, read_interactions
from recbench.data.files.source import Paths
from recbench.data.holdouts import Samples, Span, by_sample, held_out_at_the_end, held_out_in_a_file
from recbench.data.log import Log, feature_names, warn_of_one_outcome
from recbench.data.module import Split
from recbench.data.schema import ACTION, EVENT_GROUP, ITEM, USER_GROUP, Feature, SequenceSchema
from recbench.data.vocabulary import UNKNOWN
from recbench.errors import UsageError, require_at_least

# How many of each user's last items, or blocks of candidates, a split's input lacks. It is judged on the first.
_HELD_OUT = {
    "leave_last_out": {"train": 1, "val": 1, "test": 1},
    "leave_two_out": {"train": 2, "val": 2, "test": 1},
}
_MAX_TASKS = 63


class InteractionLog(Log[Histories]):
    def __init__(
        self,
        path: str | list[str] | None = None,
        max_items: int = 200,
        holdout: Literal["leave_last_out", "leave_two_out"] = "leave_last_out",
        columns: InteractionColumns | None = None,
        download: str | None = None,
        candidates: int = 10,
        train_candidates: int = 32,
        **kwargs: Any,
    ) -> None:
        """One sequence for each user, shuffled each epoch, and split across ranks without overlap.

        Args:
            path: A log of interactions, or a folder, a glob or a list of such files.
            max_items: The model sees this many of a user's latest items.
            holdout: `leave_last_out` validates and tests on each user's last item, or with labels on the last
                `candidates`. `leave_two_out` validates on as many before them, and trains on neither.
            columns: The names of the user, item and time columns, where they are not common ones, and those of any
                labels, actions and features.
            download: The data set to fetch if there is no `path`, such as `movielens-100k` or `movielens-1m`.
            candidates: With labels, how many of each user's last events are held out.
            train_candidates: With labels, how many events a training sample predicts, from the history before them.
        """
        super().__init__(**kwargs)
        require_at_least(2, max_items=max_items)
        require_at_least(1, candidates=candidates, train_candidates=train_candidates)
        if download is not None:
            movielens.require_known(download)
        self.path = path
        self.download = download
        self.max_items = max_items
        self.holdout = holdout
        self.columns = columns
        self.candidates, self.train_candidates = candidates, train_candidates
        self.held_out = _HELD_OUT[holdout]
        if self.val_path or self.test_path:
            val, test = int(not self.val_path), int(not self.test_path)
            self.held_out = {"train": val + test, "val": val, "test": test}

    @property
    def validates_on_the_test(self) -> bool:
        return self.held_out["val"] == self.held_out["test"] == 1

    def describe(self) -> SequenceSchema:
        timed = all(file.seconds is not None for file in self._files.values())
        if not self._ranks_candidates:
            causal = bool(self._main.user_features)
            return SequenceSchema(self._features(), self.max_items, timestamps=timed, causal_context=causal)
        names = tuple(self._ordered_columns()["label"])
        if len(names) > _MAX_TASKS:
            raise UsageError(f"data.columns gives {len(names)} tasks, and a log can have at most {_MAX_TASKS}.")
        most = self.max_items + max(self.candidates, self.train_candidates)
        several = names if len(names) > 1 else ()
        return SequenceSchema(self._features(), most, True, len(names) or 1, timed, task_names=several)

    def batch_count(self, split: Split) -> int:
        if (split == "predict") != self._predicting:
            return 0
        return self.batches_for(len(self._samples(split).users), "users")

    def check_batch_size(self) -> None:
        self.warn_of_a_short_batch(len(self._users), f"users to train on in {self._main.source}")

    def check_first_batch(self, split: Split) -> None:
        super().check_first_batch(split)
        if split != "train" and split in self._files:
            self._warn_of_early_targets(self._samples(split))
        if self._ranks_candidates and split in ("val", "test"):
            targets = self._samples(split).targets
            file = self._files[targets.file]
            where = f"The {'test' if split == 'test' else 'validation'} events of {file.source}"
            warn_of_one_outcome([self._labels(targets)], file.task_names, where, "positive label")

    def batch(self, split: Split, epoch: int, index: int) -> SequenceBatch:
        samples = self._batch_samples(split, epoch, index)
        targets = samples.targets
        spans = samples.latest(self.max_items) + [targets] * self._ranks_candidates
        counts = np.sum([span.counts for span in spans], axis=0)

        features = {name: (counts, self._ids(name, spans)) for name in self._of_events(self._main)}
        if ACTION in features and self._ranks_candidates:
            # A candidate's action gives its label away, and is not known when it is ranked.
            hidden = [self._ids(ACTION, [span]) for span in spans[:-1]] + [np.full(targets.counts.sum(), UNKNOWN)]
            features[ACTION] = counts, by_sample(spans, hidden)
        for name, column in self._of_users(self._files[targets.file]).items():
            features[name] = np.ones_like(counts), self._numbers(targets.file, name, column.codes[samples.users])
        blanks = {name: (features[name][0], features[name][1] == UNKNOWN) for name in self._features_with_blanks}

        rest: dict[str, Any] = {"blanks": keyed_ids(blanks) if blanks else None}
        if self.schema.timestamps:  # type: ignore[attr-defined]
            seconds = [self._seconds(span.file, span.events()) for span in spans]
            if self._ranks_candidates:  # They are ranked at one moment. The time until the next tells of a label.
                seconds[-1] = self._seconds(targets.file, np.repeat(targets.starts, targets.counts))
            rest["timestamps"] = torch.from_numpy(by_sample(spans, seconds))
        if self._ranks_candidates:
            rest |= self._for_ranking(split, targets)
        elif split != "train":
            rest["holdout"] = self._holdout(samples)
        ids = keyed_ids({name: (lengths, numbers.clip(min=0)) for name, (lengths, numbers) in features.items()})
        return SequenceBatch.of(ids, counts, targets.counts if self._ranks_candidates else None, **rest)

    def prediction_keys(self, index: int) -> dict[str, pa.Array]:
        """A row for each user, or with labels for each candidate."""
        users, _, targets = self._batch_samples("predict", 0, index)
        name, file = targets.file, self._files[targets.file]
        if not self._ranks_candidates:
            return {"user": self._for_output(name, "user", file.user_ids, users)}
        return {
            "user": self._for_output(name, "user", file.user_ids, np.repeat(users, targets.counts)),
            ITEM: self._for_output(name, ITEM, file.item_ids, file.items[targets.events()]),
        }

    def run_artifacts(self) -> dict[str, Any]:
        histories, users = self._main, len(self._main.offsets) - 1
        block = f"{self.candidates} events (fewer of a short history)" if self._ranks_candidates else "item"
        judged_on = {1: f"each user's last {block}", 2: f"each user's second-last {block}"}
        unseen = {1: judged_on[1], 2: "each user's last two " + ("blocks" if self._ranks_candidates else "items")}
        split: dict[str, Any] = {
            "file": Path(str(histories.source)).name,
            "layout": histories.layout,
            "columns": histories.columns,
            "order": "the file's" if histories.seconds is None else "by time, and then the file's",
            "rows": len(histories.items),
            "users": users,
            "items": histories.item_count,
            "users_left_out": users - len(self._users),
            "holdout": self.holdout,
            "max_items": self.max_items,
        }
        for name, blocks in self.held_out.items():
            split[name] = {"input": f"all but {unseen[blocks]}" if blocks else "all of the files before"}
            if name in self._files and name != "train":
                split[name]["target"] = f"each event of {self._files[name].source}"
            elif name != "train":
                split[name]["target"] = judged_on[blocks]
        return super().run_artifacts() | {"split": split}

    @property
    def _ranks_candidates(self) -> bool:
        return self.columns is not None and self.columns.label is not None

    def _batch_samples(self, split: Split, epoch: int, index: int) -> Samples:
        samples = self._samples(split)
        # Batches differ in size by one sample at most, so none is dropped or repeated to fill the last.
        count, part, parts = len(samples.users), index * self.ranks + self.rank, self.batch_count(split) * self.ranks
        if split == "predict":  # In the users' order.
            return samples.take(np.arange(count * part // parts, count * (part + 1) // parts))
        own = np.arange(part, count, parts)
        if split != "train":
            return samples.take(own)
        order, places = self._draws(epoch)
        samples = samples.take(order[own])
        return samples.cut_at(places[own], self.train_candidates) if self._ranks_candidates else samples

    def _draws(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The users' order, and where each is cut. Kept for the epoch: for a million, it takes longer than a step."""
        if self._drawn.get("for") != (key := (self.seed, epoch)):
            rng, users = np.random.default_rng(key), len(self._users)
            self._drawn.update({"for": key, "draws": (rng.permutation(users), rng.random(users))})
        return self._drawn["draws"]

    def _samples(self, split: Split) -> Samples:
        if split not in self._sampled:
            size = self.candidates if self._ranks_candidates else 1
            offsets, most = np.asarray(self._main.offsets), self.held_out["train"]
            if split != "train" and split in self._files:
                self._sampled[split] = held_out_in_a_file(split, self._files, size)
            elif split == "predict":
                everyone = np.arange(len(offsets) - 1)
                self._sampled[split] = held_out_at_the_end(offsets, everyone, self._ranks_candidates, most or 1, size)
            else:
                self._sampled[split] = held_out_at_the_end(offsets, self._users, self.held_out[split], most, size)
        return self._sampled[split]

    def _ids(self, feature: str, spans: list[Span]) -> np.ndarray:
        """Under the model's numbers. A file of candidates need not have actions."""
        found = []
        for span in spans:
            column, events = self._of_events(self._files[span.file]).get(feature), span.events()
            found.append(self._numbers(span.file, feature, column.codes[events]) if column else events * 0 + UNKNOWN)
        return by_sample(spans, found)

    def _seconds(self, file: Split, events: np.ndarray) -> np.ndarray:
        return self._files[file].seconds[events]  # type: ignore[index]

    def _warn_of_early_targets(self, samples: Samples) -> None:
        targets = samples.targets
        for span in samples.history if self._main.seconds is not None else ():
            known = span.counts > 0
            last = self._seconds(span.file, (span.starts + span.counts - 1)[known])
            if users := len(np.unique(samples.users[known][self._seconds(targets.file, targets.starts[known]) < last])):
                early = f"{users:,} users' events in {self._files[targets.file].source} begin before their last one in"
                advice = "The model sees their future, so split the log by time."
                warnings.warn(f"{early} {self._files[span.file].source}. {advice}", stacklevel=1)

    def _holdout(self, samples: Samples) -> Holdout:
        history, sequences = samples.history, np.arange(len(samples.users))
        owners = np.repeat(sequences, np.sum([span.counts for span in history], axis=0))
        seen = np.stack([owners, items := self._ids(ITEM, history)])[:, items != UNKNOWN]
        following = np.full(len(sequences), UNKNOWN) if self._predicting else self._ids(ITEM, [samples.targets])
        return Holdout(torch.from_numpy(following).long(), torch.from_numpy(np.ascontiguousarray(seen)))

    def _for_ranking(self, split: Split, targets: Span) -> dict[str, torch.Tensor]:
        if split == "predict":
            return {"labels": torch.zeros(int(targets.counts.sum()), dtype=torch.int64)}
        labels = self._labels(targets)
        found = {"labels": labels @ (1 << np.arange(labels.shape[1]))}
        if split != "train":
            found["item_means"] = self._item_means[self._ids(ITEM, [targets])]
        return {name: torch.from_numpy(values) for name, values in found.items()}

    def _labels(self, targets: Span) -> np.ndarray:
        file = self._files[targets.file]
        assert file.ratings is not None
        return file.ratings[targets.events()] >= file.threshold

    @cached_property
    def _item_means(self) -> np.ndarray:
        """[items + 1, tasks]. An item without a rating in training, and the unknown one at the end, get the mean."""
        assert self._main.ratings is not None
        (history,) = self._samples("train").history
        items, ratings = self._ids(ITEM, [history]), self._main.ratings[history.events()]
        known, size = items != UNKNOWN, len(self._numbering.ids[ITEM]) + 1
        counts = np.bincount(items[known], minlength=size)[:, None]
        sums = np.stack([np.bincount(items[known], task[known], size) for task in ratings.T], axis=1)
        return np.where(counts, sums / counts.clip(min=1), ratings.mean(axis=0, dtype=np.float64))

    @cached_property
    def _features_with_blanks(self) -> list[str]:
        """The same for every batch, as the balancer needs."""
        numbers = self._numbering.numbers
        unknown = {name for (_, name), each in numbers.items() if each is not None and (each == UNKNOWN).any()}
        hidden = {ACTION} if self._ranks_candidates else set()
        return [feature.name for feature in self.schema.features if feature.name in unknown | hidden]

    def _of_events(self, file: Histories) -> dict[str, Categories]:
        found = {ITEM: Categories(file.items, file.item_ids)} | ({ACTION: file.action} if file.action else {})
        return found | {self._names[column]: each for column, each in file.event_features.items()}

    def _of_users(self, file: Histories) -> dict[str, Categories]:
        return {self._names[column]: each for column, each in file.user_features.items()}

    @cached_property
    def _names(self) -> dict[str, str]:
        columns = [*self._main.event_features, *self._main.user_features]
        return dict(zip(columns, feature_names(columns, taken=(ITEM, ACTION, USER_GROUP, EVENT_GROUP)), strict=True))

    def _raw_ids(self, file: Histories) -> dict[Feature, pa.Array]:
        found = {}
        for name, each in self._of_events(file).items():
            is_own = name not in (ITEM, ACTION)
            found[Feature(name, None, EVENT_GROUP if is_own else None, per_item=is_own)] = each.ids
        return found | {Feature(name, None, USER_GROUP): each.ids for name, each in self._of_users(file).items()}

    def _ordered_columns(self) -> dict[str, list[str]]:
        if self._predicting and self._trained_on:
            return dict(self._trained_on.columns)
        own = list(self._main.task_names)
        trained = self._trained_on.columns["label"] if self._trained_on else own
        if len(trained) > 1 and own != trained:
            raise UsageError(f"The model's tasks are {', '.join(trained)}. Give data.columns those, in that order.")
        return {"label": own}

    def _read_files(self) -> dict[Split, Histories]:
        files: dict[Split, Histories] = {"train": self._read(read_interactions, self._main_path(), self.columns)}
        for split, path in self._own_paths().items():
            columns = self.columns
            if split == "predict":
                if not self._ranks_candidates:
                    raise UsageError("Retrieval predicts for the users of data.path. Remove data.predict_path.")
                columns = replace(columns, action=None, label=None, threshold=None, positive=None)  # type: ignore[type-var]
            files[split] = self._read(read_interactions, path, columns)
            if (files[split].seconds is None) != (files["train"].seconds is None):
                raise UsageError(f"Only one of {files['train'].source} and {files[split].source} has times.")
            for column in files["train"].event_features.keys() ^ files[split].event_features.keys():
                raise UsageError(f"{files[split].source} names the column {column!r} otherwise. Name them alike.")
        return files

    def _main_path(self) -> Paths:
        if self.path is not None:
            return self.path
        if self.download is None:
            raise UsageError(
                "This run trains on a file of (user, item, time) rows, and none was given. "
                "Pass DATA=PATH to make, or --data PATH to recbench, or set data.path."
            )
        return movielens.fetch(self.download)

    @cached_property
    def _users(self) -> np.ndarray:
        """Those with an item to train on, besides the held-out ones."""
        needed, source = self.held_out["train"] + 1, self._main.source
        usable = np.diff(self._main.offsets) >= needed
        if not usable.any():
            raise UsageError(f"No user in {source} has the {needed} interactions that a holdout needs.")
        if not usable.all():
            message = f"{(~usable).sum()} users in {source} have under {needed} interactions and are left out."
            warnings.warn(message, stacklevel=1)
        return np.flatnonzero(usable)

    @cached_property
    def _sampled(self) -> dict[Split, Samples]:
        return {}

    @cached_property
    def _drawn(self) -> dict[str, Any]:
        return {}
