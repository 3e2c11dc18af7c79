"""vLLM as a backend."""
