"""The prompts, reward and settings that both sides of the step benchmark share."""

import random
import zlib
from dataclasses import dataclass
from typing import Any

import torch

from lightning_rollout.engines.vllm_engine import CPU_DEFAULTS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS_PER_STEP = 4
NUM_GENERATIONS = 8
MAX_COMPLETION_LENGTH = 128
LEARNING_RATE = 1e-6
IMPORTANCE_CLIP = 3.0
WORKED_EXAMPLES = {"short": 0, "long": 4}


@dataclass
class Workload:
    model: str
    rows: list[dict[str, Any]]
    steps: int

    @property
    def engine_args(self) -> dict[str, Any]:
        shared = {"dtype": "bfloat16", "max_model_len": 2048, "max_num_batched_tokens": 4096}
        if torch.cuda.is_available():
            return shared
        return shared | CPU_DEFAULTS


def build_prompts(problems: list[dict[str, Any]], name: str, steps: int) -> list[dict[str, Any]]:
    """Every prompt gets its own worked examples, so different prompts share only the template's header."""
    shots = WORKED_EXAMPLES[name]
    drawn = iter(random.Random(0).sample(problems, steps * PROMPTS_PER_STEP * (shots + 1)))
    rows = []
    for problem in drawn:
        messages = []
        for example in (next(drawn) for _ in range(shots)):
            messages.append({"role": "user", "content": example["question"]})
            messages.append({"role": "assistant", "content": example["answer"]})
        rows.append({"prompt": [*messages, {"role": "user", "content": problem["question"]}]})
    return rows


def checksum_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Differs within every group, so that no sample has zero advantage and none can be skipped."""
    return [zlib.crc32(repr(ids).encode()) / 2**32 for ids in completion_ids]
