"""The HTML page that a run leaves."""
