"""Watching a run: metrics, checks and the report."""
