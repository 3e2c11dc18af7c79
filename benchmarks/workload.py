"""The prompts, reward and settings that both sides of the step benchmark share."""

import random
import zlib
from dataclasses import dataclass
from typing import Any

import torch

from lightning_rollout.engines.vllm_engine import CPU_DEFAULTS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NUM_GENERATIONS = 8
LEARNING_RATE = 1e-6
IMPORTANCE_CLIP = 3.0
WORKED_EXAMPLES = {"short": 0, "long": 4}


@dataclass
class Workload:
    model: str
    rows: list[dict[str, Any]]
    steps: int
    prompts_per_step: int
    max_completion_length: int
    engine: str
    engine_overrides: dict[str, Any]
    compile_layers: bool = False

    @property
    def engine_args(self) -> dict[str, Any]:
        shared = {"dtype": "bfloat16", "max_model_len": 2048 + self.max_completion_length}
        if torch.cuda.is_available():
            sequences = self.prompts_per_step * NUM_GENERATIONS
            shared |= {"max_num_batched_tokens": 16384, "max_num_seqs": sequences}
            return shared | self.engine_overrides
        return shared | {"max_num_batched_tokens": 4096} | CPU_DEFAULTS | self.engine_overrides


def build_prompts(problems: list[dict[str, Any]], name: str, count: int) -> list[dict[str, Any]]:
    """Every prompt gets its own worked examples, so different prompts share only the template's header."""
    shots = WORKED_EXAMPLES[name]
    drawn = iter(random.Random(0).sample(problems, count * (shots + 1)))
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
