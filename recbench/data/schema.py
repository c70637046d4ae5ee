"""What a data set's batches hold. Models and tables take their sizes from it."""

from dataclasses import dataclass
from typing import ClassVar

ITEM = "item"
ACTION = "action"
CLICK_GROUP = "categorical"
"""The entry of model.tables that serves all features of a click log, real or fitted."""
USER_GROUP, EVENT_GROUP = "user_features", "event_features"
"""The same for an interaction log's features of users, and of events."""


@dataclass(frozen=True)
class Feature:
    """A stream of ids, which gets one embedding table."""

    name: str
    id_count: int | None
    """Its ids lie in [0, id_count). None allows any 64-bit id."""
    group: str | None = None
    """Features of one group can share one entry of `model.tables`."""
    weighted: bool = False
    per_item: bool = False
    """In a sequence, it has one id for each item, whose row is added to the item's token."""


@dataclass(frozen=True)
class Schema:
    pooled: ClassVar[bool] = False
    """Whether each sample's rows are summed to one vector."""
    features: tuple[Feature, ...]


@dataclass(frozen=True)
class ClickSchema(Schema):
    """Describes ClickBatch: each feature is a bag of ids."""

    pooled: ClassVar[bool] = True
    dense: int
    tasks: int = 1
    """Labels for each sample."""
    task_names: tuple[str, ...] = ()
    """If there are several, for their metrics and their predictions."""


@dataclass(frozen=True)
class SequenceSchema(Schema):
    """Describes SequenceBatch. A feature has one id a sequence, unless it is `item`, `action` or `per_item`."""

    max_items: int
    """The most items in one sequence, candidates included."""
    candidates: bool = False
    tasks: int = 0
    """Bits in each label; 0 if there are no labels."""
    timestamps: bool = False
    causal_context: bool = False
    """Contextual tokens do not see the history. Without candidates, they would pass its future on to each item."""
    task_names: tuple[str, ...] = ()
    action_bits: int = 0
    """How many bits the batches' `action_bits` have; 0 if there are none."""

    @property
    def context(self) -> list[str]:
        return [feature.name for feature in self.features if feature.name not in (ITEM, ACTION, *self.of_events)]

    @property
    def of_events(self) -> list[str]:
        return [feature.name for feature in self.features if feature.per_item and feature.name not in (ITEM, ACTION)]

    @property
    def tokens_per_item(self) -> int:
        return 2 if any(feature.name == ACTION for feature in self.features) else 1

    @property
    def item_count(self) -> int | None:
        return next(feature.id_count for feature in self.features if feature.name == ITEM)
