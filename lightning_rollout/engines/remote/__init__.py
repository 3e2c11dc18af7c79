"""Stock `vllm serve` servers as engines, and other servers as references."""
