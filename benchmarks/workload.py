"""The prompts, reward and settings that both sides of the step benchmark share."""

import random
import zlib
from dataclasses import dataclass
from typing import Any

import torch

from lightning_rollout.engines.vllm.engine import CPU_DEFAULTS
from lightning_rollout.rewards.builtin import similarity

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NUM_GENERATIONS = 8
IMPORTANCE_CLIP = 3.0
TRAINER: dict[str, Any] = {"devices": 1, "precision": "bf16-mixed", "gradient_clip_val": 1.0, "logger": False}
TRAINER |= dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
TOOL_TURNS, TOKENS_A_CALL = 5, 64
# Both sides log these under the same names.
LOGGED = {
    "length": "completions/mean_length",
    "calls": "tools/call_frequency",
    "gap": "sampling/sampling_logp_difference/mean",
}


@dataclass
class Workload:
    model: str
    rows: list[dict[str, Any]]
    steps: int
    prompts_per_step: int
    max_completion_length: int
    engine: str
    engine_overrides: dict[str, Any]
    compile_layers: bool
    lora: bool
    tools: bool
    held_out: list[dict[str, Any]] | None = None  # with these, it learns `last_word`, and stops when it has
    seed: int = 0
    budget: int | None = None  # our side's tokens in a pass
    padded: bool = False  # our side does without trees

    @property
    def reward(self) -> Any:
        return similarity if self.held_out else checksum_reward

    @property
    def learning_rate(self) -> float:
        return 3e-5 if self.held_out else 1e-6

    @property
    def peft_config(self) -> Any:
        from peft import LoraConfig

        return (
            LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear") if self.lora else None
        )

    @property
    def engine_args(self) -> dict[str, Any]:
        longest_prompt = 10240 if self.budget else 2048
        shared = {"dtype": "bfloat16", "max_model_len": longest_prompt + self.max_completion_length}
        if torch.cuda.is_available():
            sequences = self.prompts_per_step * NUM_GENERATIONS
            shared |= {"max_num_batched_tokens": 16384, "max_num_seqs": sequences}
            return shared | self.engine_overrides
        return (
            shared
            | {"max_num_batched_tokens": max(4096, longest_prompt + self.max_completion_length)}
            | CPU_DEFAULTS
            | self.engine_overrides
        )


def build_prompts(problems: list[dict[str, Any]], shots: int, count: int) -> list[dict[str, Any]]:
    """Every prompt gets its own worked examples, so different prompts share only the template's header."""
    drawn = iter(random.Random(0).sample(problems, count * (shots + 1)))
    rows = []
    for problem in drawn:
        messages = []
        for example in (next(drawn) for _ in range(shots)):
            messages.append({"role": "user", "content": example["question"]})
            messages.append({"role": "assistant", "content": example["answer"]})
        rows.append({"prompt": [*messages, {"role": "user", "content": problem["question"]}]})
    return rows


def look_up(word: str) -> str:
    """Finds a word in the dictionary.

    Args:
        word: The word.
    """
    return (
        f"The word {word} is on page {zlib.crc32(str(word).encode()) % 900} of the dictionary, which gives no example."
    )


def checksum_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Differs within every group, so that no sample has zero advantage and none can be skipped."""
    return [zlib.crc32(repr(ids).encode()) / 2**32 for ids in completion_ids]
