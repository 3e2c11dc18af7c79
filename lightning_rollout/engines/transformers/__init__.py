"""A Transformers model as a backend."""
