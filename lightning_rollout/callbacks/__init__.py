"""Optional callbacks, which write a run's results."""
