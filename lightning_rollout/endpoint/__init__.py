"""The OpenAI-compatible server through which agents are trained, and its store."""
