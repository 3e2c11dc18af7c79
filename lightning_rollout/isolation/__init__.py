"""Rewards and tools in processes of their own, which may crash or hang without harm to the run."""
