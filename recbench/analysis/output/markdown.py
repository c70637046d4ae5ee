"""Markdown, for a pull request and for MLflow."""

import html
import re

from recbench.analysis.comparison import Verdicts
from recbench.analysis.explanation import Explanation
from recbench.analysis.output import studies, tables
from recbench.analysis.output.tables import Table
from recbench.analysis.runsets import RunSet

# An underscore within a word is no emphasis.
_MARKUP = re.compile(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])")


def summary(verdicts: Verdicts, explanations: dict[RunSet, Explanation] | None = None) -> str:
    return "\n\n".join([escape(tables.method(verdicts)), _table(tables.verdict_table(verdicts, explanations))])


def document(verdicts: Verdicts) -> str:
    parts = [f"### {escape(verdicts.title)}: {tables.headline(verdicts)}", summary(verdicts)]
    if (checks := tables.check_table(verdicts)).rows:
        parts += ["Other checks, where ? is inconclusive:", _table(checks)]
    for section in studies.sections(verdicts):
        parts += [f"{escape(section.title)}:", _table(section.table), escape(section.note)]
    if verdicts.warnings:
        parts.append("\n".join(f"- **Warning:** {escape(warning)}" for warning in verdicts.warnings))
    if (differences := tables.difference_table(verdicts)).rows:
        parts += ["What differs:", _table(differences)]
    return "\n\n".join(parts)


def escape(text: str) -> str:
    """So that it makes no markup, link, mention or emoji. Entities are what every renderer agrees on."""
    text = re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", " ", html.escape(text, quote=False))
    text = _MARKUP.sub(lambda found: f"&#{ord(found[0])};", text)
    return re.sub(r"(@|:(?=\S)|(?i:www)(?=\.))", r"\1&#8288;", text)  # A word joiner, which does not show.


def _table(table: Table) -> str:
    rule = ["---:" if at in table.numeric else "---" for at in range(len(table.headers))]
    rows = [
        [f"**{escape(cell.text)}**" if cell.tone in ("bad", "good") else escape(cell.text) for cell in row]
        for row in table.rows
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in [list(map(escape, table.headers)), rule, *rows])
