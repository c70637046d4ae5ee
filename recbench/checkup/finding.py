from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "note", "problem"]
    """With a problem, some command would fail."""
    subject: str
    text: str
    fix: str = ""
