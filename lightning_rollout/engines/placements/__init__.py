"""Where engines run: on the trainer's own devices, or on others."""
