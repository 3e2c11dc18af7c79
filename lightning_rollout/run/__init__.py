"""One `fit` or evaluation: its checks before the start, its parts, and its state in a checkpoint."""
