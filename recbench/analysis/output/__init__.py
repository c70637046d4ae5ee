"""Verdicts and explanations as tables, Markdown, CSV, JSON and the report."""
