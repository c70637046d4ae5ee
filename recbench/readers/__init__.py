"""Users' data files, as arrays. Nothing here imports torch."""

from recbench.readers.columns import ClickColumns, InteractionColumns
from recbench.readers.logs import Clicks, Histories
from recbench.readers.reading import read_any, read_clicks, read_interactions

__all__ = ["ClickColumns", "Clicks", "Histories", "InteractionColumns", "read_any", "read_clicks", "read_interactions"]
