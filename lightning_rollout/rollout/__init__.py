"""From prompts to training batches: the coordinator, its sources of groups, and the loaders."""
