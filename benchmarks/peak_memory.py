"""The allocator's peak over two updates on the same made-up rollouts, with TRL's leanest settings and with ours.

`python -m benchmarks.peak_memory` needs a GPU, or the stub's mode "count". No engine runs.
"""

import argparse
import tempfile
from contextlib import nullcontext
from typing import Any, NamedTuple
from unittest import mock

import torch
from bitsandbytes.optim import GlobalOptimManager
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks import made_up
from benchmarks.made_up import Memory, Shape
from benchmarks.random_models import SHAPES, make_random
from lightning_rollout import PolicyModule
from lightning_rollout.policy.stash import stashed_bytes
from lightning_rollout.utils.memory import use_expandable_segments
from tests import tiny
from tests.gpu import GIB, ON_THE_STUB
from tests.gpu.real_sizes import without_checks_of_values
from tests.stub_gpu.shims.aten import compute_integers_on_cpu


class Case(NamedTuple):
    dtype: torch.dtype
    our_optimizer: str | None
    their_optimizer: str  # not a paged one, whose state is on the GPU but outside the allocator
    has_adapter: bool = False

    def peft_config(self) -> LoraConfig | None:
        return LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear") if self.has_adapter else None


CASES = {
    "fp32": Case(torch.float32, None, "adamw_torch_fused"),
    "8bit": Case(torch.bfloat16, "adamw_8bit", "adamw_bnb_8bit"),
    "lora": Case(torch.bfloat16, None, "adamw_torch_fused", has_adapter=True),
}


class Meter(TrainerCallback):
    memory: Memory

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        torch.cuda.reset_peak_memory_stats()

    def on_step_end(self, *_: Any, model: Any, optimizer: Any, **__: Any) -> None:
        self.memory = Memory.so_far(model, optimizer)


def of_trl(model: Any, case: Case, shape: Shape) -> Memory:
    """One sequence in a pass, every layer checkpointed and offloaded, and the fused head that it always has."""
    tokenizer = tiny.make_tokenizer()

    def rollout(prompts: list[str], _: Any) -> dict[str, Any]:
        completions = [made_up.completion_ids(number, shape.completion_tokens) for number in range(len(prompts))]
        logprobs = [[0.0] * len(ids) for ids in completions]
        return {"prompt_ids": tokenizer(prompts).input_ids, "completion_ids": completions, "logprobs": logprobs}

    meter = Meter()
    # TRL would turn checkpointing off for each rollout, and then on again without the offload.
    keep_offload = mock.patch("trl.trainer.grpo_trainer.disable_gradient_checkpointing", lambda *_: nullcontext())
    with tempfile.TemporaryDirectory() as folder, keep_offload:
        config = GRPOConfig(
            output_dir=folder,
            max_steps=made_up.UPDATES,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=shape.samples,
            num_generations=shape.samples,
            max_completion_length=shape.completion_tokens,
            bf16=True,
            optim=case.their_optimizer,
            activation_checkpointing=True,
            activation_checkpointing_kwargs={"use_reentrant": False, "offload": True},
            save_strategy="no",
            report_to="none",
            logging_strategy="no",
            disable_tqdm=True,
        )
        GRPOTrainer(
            model,
            made_up.by_chance,
            config,
            Dataset.from_list([{"prompt": " ".join(shape.prompt())}] * made_up.UPDATES),
            processing_class=tokenizer,
            callbacks=[meter],
            peft_config=case.peft_config(),
            rollout_func=rollout,
        ).train()
    GlobalOptimManager.get_instance().initialize()  # or it would keep the embedding
    if torch.cuda.host_memory_stats()["allocated_bytes.current"] < 1 << 20:
        raise RuntimeError("TRL offloaded nothing, so these were not its leanest settings.")
    return meter.memory


def of_ours(model: Any, case: Case, shape: Shape, max_tokens: int) -> Memory:
    tokenizer = tiny.make_tokenizer()
    module = PolicyModule(model, peft_config=case.peft_config(), tokenizer=tokenizer, optimizer=case.our_optimizer)
    with without_checks_of_values() if ON_THE_STUB else nullcontext():
        return made_up.fit(module, shape, max_tokens, offload_activations=True).memory


def compare(name: str, case: Case, shape: Shape, max_tokens: int) -> str:
    made_up.clear_the_gpu()
    ours = of_ours(make_random(name, case.dtype), case, shape, max_tokens)
    made_up.clear_the_gpu()
    theirs = of_trl(make_random(name, case.dtype), case, shape)
    our_rest = ours.peak - ours.state
    their_rest = theirs.peak - theirs.state
    return (
        f"peak {ours.peak / GIB:.2f} GiB against TRL's {theirs.peak / GIB:.2f} ({ours.peak / theirs.peak:.0%}); "
        f"above weights, gradients and optimizer state {our_rest / GIB:.2f} against {their_rest / GIB:.2f} "
        f"({our_rest / their_rest:.0%}); pinned so far {stashed_bytes(torch.device('cuda:0')) / GIB:.2f} against "
        f"{torch.cuda.host_memory_stats()['allocated_bytes.current'] / GIB:.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SHAPES, default="qwen2-1.5b")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--tokens", type=int, default=8192, help="of a sequence")
    parser.add_argument("--prompt-tokens", type=int, default=256, help="of those")
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--max-tokens", type=int, default=1024, help="our `max_tokens_per_microbatch`")
    options = parser.parse_args()
    use_expandable_segments()  # for both sides
    if ON_THE_STUB:
        compute_integers_on_cpu()
    shape = Shape(options.prompt_tokens, options.tokens - options.prompt_tokens, options.samples)
    for case in options.cases:
        print(f"{case}: {compare(options.model, CASES[case], shape, options.max_tokens)}", flush=True)


if __name__ == "__main__":
    main()
