"""Verdicts and explanations as tables, Markdown, JSON, CSV and the report."""
