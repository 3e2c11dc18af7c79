"""Times whole steps of TRL's GRPOTrainer."""

from typing import Any
from unittest import mock

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from trl.generation import vllm_generation

from benchmarks import workload as shared
from benchmarks.meters import StepMeter


class StepClock(TrainerCallback):
    def __init__(self, meter: StepMeter) -> None:
        self._meter = meter

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_training_stop |= self._meter.end_step()


@torch.no_grad()
def gap_after_a_change(trainer: Any) -> float:
    """Whether its sync works here: moves the weights, syncs, and compares the engine's logprobs with the model's."""
    from vllm import SamplingParams

    model, generation, prompt = trainer.model, trainer.vllm_generation, list(range(100, 116))
    for parameter in filter(lambda one: one.requires_grad, model.parameters()):
        parameter.add_(torch.randn_like(parameter), alpha=0.2 * parameter.std().item())
    generation.sync_weights()
    sampling = SamplingParams(max_tokens=32, ignore_eos=True, logprobs=0, seed=0)
    (output,) = generation.llm.generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False)[0].outputs
    ids = torch.tensor([*prompt, *output.token_ids], device=model.device)
    own = model(ids[None]).logits[0, len(prompt) - 1 : -1].float().log_softmax(-1).gather(1, ids[len(prompt) :, None])
    sampled = [one[token].logprob for one, token in zip(output.logprobs, output.token_ids, strict=True)]
    return (own[:, 0].cpu() - torch.tensor(sampled)).abs().mean().item()


def run(workload: shared.Workload, microbatch: int, folder: str) -> list[dict[str, float]]:
    on_gpu = torch.cuda.is_available()
    config = GRPOConfig(
        output_dir=folder,
        max_steps=workload.steps,
        per_device_train_batch_size=microbatch,
        gradient_accumulation_steps=workload.prompts_per_step * shared.NUM_GENERATIONS // microbatch,
        num_generations=shared.NUM_GENERATIONS,
        max_completion_length=workload.max_completion_length,
        learning_rate=workload.learning_rate,
        seed=workload.seed,
        lr_scheduler_type="constant",
        max_grad_norm=1.0,
        bf16=True,
        use_cpu=not on_gpu,
        model_init_kwargs={"dtype": "float32"},
        gradient_checkpointing=False,
        router_aux_loss_coef=0.0,
        shuffle_dataset=False,
        use_vllm=workload.engine == "vllm",
        vllm_mode="colocate",
        vllm_importance_sampling_mode="token_truncate",
        vllm_importance_sampling_clip_max=shared.IMPORTANCE_CLIP,
        max_tool_calling_iterations=shared.TOOL_TURNS - 1,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    build_llm, options = vllm_generation.LLM, {"tools": [shared.look_up]} if workload.tools else {}
    # GRPOConfig cannot pass engine arguments through, and both sides must have the same ones.
    with mock.patch.object(vllm_generation, "LLM", lambda **args: build_llm(**args | workload.engine_args)):
        data = Dataset.from_list(workload.rows)
        trainer = GRPOTrainer(
            workload.model, workload.reward, config, data, peft_config=workload.peft_config, **options
        )
    trainer.add_callback(StepClock(meter := StepMeter(trainer.model, trainer.processing_class, workload.held_out)))
    trainer._generate = meter.timing("generate", trainer._generate)
    if config.use_vllm:
        trainer.vllm_generation.sync_weights = meter.timing("sync", trainer.vllm_generation.sync_weights)
    trainer.train()
    logs = [entry for entry in trainer.state.log_history if shared.LOGGED["length"] in entry]
    after_change = {"gap_after_change": gap_after_a_change(trainer)} if config.use_vllm else {}
    return [
        step
        | {name: log.get(key, 0.0) for name, key in shared.LOGGED.items()}
        | {"generate": step["generate"] - step["sync"]}  # which happens inside it
        | after_change
        for step, log in zip(meter.steps, logs, strict=True)
    ]
