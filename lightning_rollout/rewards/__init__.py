"""Reward functions, and the scorer that runs them."""

from lightning_rollout.rewards.builtin import exact_match, format_reward, math_answer, one_word, similarity

__all__ = ["exact_match", "format_reward", "math_answer", "one_word", "similarity"]
