"""What differs between Lightning's strategies: sharding, offload, checkpoints, signals and export."""
