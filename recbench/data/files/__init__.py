"""Users' data files, as arrays. Nothing here imports torch."""

from recbench.data.files.columns import ClickColumns, InteractionColumns
from recbench.data.files.logs import Clicks, Histories, read_any, read_clicks, read_interactions

__all__ = ["ClickColumns", "Clicks", "Histories", "InteractionColumns", "read_any", "read_clicks", "read_interactions"]
