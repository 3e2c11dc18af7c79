"""The process that an engine runs in, and the trainer's end of it."""
