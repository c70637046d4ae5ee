"""What a data set's batches hold. Models and tables take their sizes from it."""

from dataclasses import dataclass
from typing import ClassVar

ITEM = "item"
ACTION = "action"
CLICK_GROUP = "categorical"
"""The entry of model.tables that serves all features of a click log, real or fitted."""


@dataclass(frozen=True)
class Feature:
    """A stream of ids, which gets one embedding table."""

    name: str
    id_count: int | None
    """Its ids lie in [0, id_count). None allows any 64-bit id."""
    group: str | None = None
    """Features of one group can share one entry of `model.tables`."""
    weighted: bool = False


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


@dataclass(frozen=True)
class SequenceSchema(Schema):
    """Describes SequenceBatch. A feature not named `item` or `action` is contextual: one id a sequence."""

    max_items: int
    """The most items in one sequence, candidates included."""
    candidates: bool = False
    tasks: int = 0
    """Bits in each label; 0 if there are no labels."""
    timestamps: bool = False

    @property
    def context(self) -> list[str]:
        return [feature.name for feature in self.features if feature.name not in (ITEM, ACTION)]

    @property
    def tokens_per_item(self) -> int:
        return 2 if any(feature.name == ACTION for feature in self.features) else 1

    @property
    def item_count(self) -> int | None:
        return next(feature.id_count for feature in self.features if feature.name == ITEM)
