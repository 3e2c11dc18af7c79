"""Times whole steps of TRL's GRPOTrainer."""

import time
from typing import Any
from unittest import mock

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from trl.generation import vllm_generation

from benchmarks import workload as shared


class StepClock(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())


def run(workload: shared.Workload, microbatch: int, folder: str) -> list[dict[str, float]]:
    on_gpu = torch.cuda.is_available()
    config = GRPOConfig(
        output_dir=folder,
        max_steps=workload.steps,
        per_device_train_batch_size=microbatch,
        gradient_accumulation_steps=workload.prompts_per_step * shared.NUM_GENERATIONS // microbatch,
        num_generations=shared.NUM_GENERATIONS,
        max_completion_length=workload.max_completion_length,
        learning_rate=shared.LEARNING_RATE,
        lr_scheduler_type="constant",
        max_grad_norm=1.0,
        bf16=True,
        use_cpu=not on_gpu,
        model_init_kwargs={"dtype": "float32"},
        gradient_checkpointing=False,
        shuffle_dataset=False,
        use_vllm=workload.engine == "vllm",
        vllm_mode="colocate",
        vllm_importance_sampling_mode="token_truncate",
        vllm_importance_sampling_clip_max=shared.IMPORTANCE_CLIP,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    clock, build_llm = StepClock(), vllm_generation.LLM
    # GRPOConfig cannot pass engine arguments through, and both sides must have the same ones.
    with mock.patch.object(vllm_generation, "LLM", lambda **args: build_llm(**args | workload.engine_args)):
        trainer = GRPOTrainer(
            workload.model, shared.checksum_reward, config, Dataset.from_list(workload.rows), callbacks=[clock]
        )
    trainer.train()
    key = "completions/mean_length"
    lengths = [entry[key] for entry in trainer.state.log_history if key in entry]
    return [{"ended": ended, key: length} for ended, length in zip(clock.ends, lengths, strict=True)]
