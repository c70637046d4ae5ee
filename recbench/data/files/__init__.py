"""Users' data files, as arrays. Nothing here imports torch."""

from recbench.data.files.columns import ClickColumns, InteractionColumns
from recbench.data.files.logs import Bag, Categories, Clicks, Histories, read_any, read_clicks, read_interactions
from recbench.data.files.tables import ColumnsError

__all__ = [
    "Bag",
    "Categories",
    "ClickColumns",
    "Clicks",
    "ColumnsError",
    "Histories",
    "InteractionColumns",
    "read_any",
    "read_clicks",
    "read_interactions",
]
