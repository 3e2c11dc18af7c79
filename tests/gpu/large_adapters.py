"""Whole runs of a large model with LoRA or QLoRA: do they fit the card? For the stub's mode "count".

As a module, it takes any lengths and overrides: `python -m tests.gpu.large_adapters --help`.
"""

import argparse
import gc
import json
import random
import tempfile
from contextlib import ExitStack, chdir
from dataclasses import replace
from pathlib import Path
from unittest import mock

import lightning as L
import torch
from transformers import AutoModelForCausalLM

from lightning_rollout.engines import ColocatedEngine
from lightning_rollout.policy.logprobs import uses_trees
from lightning_rollout.strategies.parking import ParkedBase
from lightning_rollout.train import assemble
from lightning_rollout.utils.memory import release_cached_memory
from tests.gpu import GIB, require
from tests.gpu.real_sizes import SHAPES, config_of, save_empty_model, save_tokenizer, without_checks_of_values
from tests.gpu.recipes import by_chance, runs_out_of_memory
from tests.stub_gpu.counts import Counts, take_peak
from tests.stub_gpu.shims.aten import compute_integers_on_cpu
from tests.support.configs import settings_of

TEMPLATE_TOKENS = 128  # at most
WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight"]


class Watcher(L.Callback):
    def __init__(self):
        self.counts = []
        self.longest = 0
        self.parked = 0

    def on_train_batch_start(self, trainer, module, batch, _):
        turns = [episode.turns[0] for group in batch.groups for episode in group.episodes]
        self.longest = max(self.longest, *(len(turn.prompt_ids) + len(turn.token_ids) for turn in turns))

    def on_before_optimizer_step(self, *_):
        self.counts.append(Counts.now(all_processes=True))

    def on_train_end(self, *_):
        self.runs_out = runs_out_of_memory()


def check_fit(device, name, kind, prompt_tokens=1024, completion_tokens=1024, samples=4, overrides=()):
    """Two steps of one prompt, a validation, a checkpoint, and a step after a resume. Every completion is the longest.

    The control is that the card does run out.
    """
    compute_integers_on_cpu()
    overrides = [
        f"model={kind}",
        f"model.name={name}",
        "data.train=rows.jsonl",
        "data.val=1",
        "data.prompts_per_step=1",
        f"rollout.num_generations={samples}",
        f"rollout.max_completion_length={completion_tokens}",
        "trainer.val_check_interval=2",
        "trainer.num_sanity_val_steps=0",
        "trainer.enable_progress_bar=false",
        "callbacks.model_checkpoint.every_n_train_steps=2",
        *overrides,
    ]
    with tempfile.TemporaryDirectory() as folder, chdir(folder), ExitStack() as stand_ins:
        stand_ins.enter_context(without_checks_of_values())
        stand_ins.enter_context(mock.patch.object(ColocatedEngine, "generate", longest(ColocatedEngine.generate)))
        for check in ("start.Start.resume", "frozen_base.FrozenBase.check"):  # nothing is quantised twice alike here
            stand_ins.enter_context(mock.patch(f"lightning_rollout.training.{check}"))
        write_inputs(name, prompt_tokens, prompt_tokens + completion_tokens + TEMPLATE_TOKENS)
        first = run(overrides, 2)
        saved = Path("checkpoints/last.ckpt").stat().st_size
        second = run(overrides, 3, "checkpoints/last.ckpt")
    require(len(first.counts) == 2 and len(second.counts) == 1, "the resumed run did not take just the next step")
    require(first.longest >= prompt_tokens + completion_tokens, f"the longest sequence had {first.longest} tokens")
    require(first.counts[1].bytes_pinned >= first.parked, "the base waited in memory that is not pinned")
    step = first.counts[1].since(first.counts[0])
    return require(
        first.runs_out,
        f"{max(first.peak, second.peak) / GIB:.1f} of {torch.cuda.mem_get_info(device)[1] / GIB:.1f} GiB at the peak, "
        f"with sequences of {first.longest} tokens; {first.counts[1].bytes_pinned / GIB:.1f} pinned on the host; "
        f"{step.bytes_to_card / GIB:.1f} go to the card in a step, and {step.bytes_to_host / GIB:.1f} to the host; "
        f"a checkpoint has {saved / GIB:.2f}. {first.budget} {first.sizes}",
    )


def run(overrides, steps, checkpoint=None):
    def noting_size(base):
        watcher.parked = base.nbytes
        move_out(base)

    move_out = ParkedBase.move_out
    settings = settings_of(*overrides, f"trainer.max_steps={steps}")
    settings["rollout"]["reward_funcs"] = [f"{by_chance.__module__}:by_chance"]
    trainer, model, data, rollout = assemble(settings, Path())
    watcher = Watcher()
    trainer.callbacks.append(watcher)
    take_peak()
    with mock.patch.object(ParkedBase, "move_out", noting_size):
        trainer.fit(model, datamodule=data, ckpt_path=checkpoint)
    watcher.peak = take_peak()
    watcher.budget = rollout.run.fitting.budget.describe()
    require(uses_trees(model.model), "it trained on padded rows")
    watcher.sizes = rollout.engine.sizes
    del trainer, model, data, rollout
    gc.collect()
    release_cached_memory(torch.device("cuda"))
    return watcher


def write_inputs(name, prompt_tokens, context):
    """The model goes into a folder of its name, in bf16 as it is published. Each word of a prompt is a token."""
    generator = random.Random(0)
    prompts = [" ".join(generator.choices(WORDS, k=prompt_tokens)) for _ in range(5)]
    Path("rows.jsonl").write_text("\n".join(json.dumps({"prompt": prompt}) for prompt in prompts))
    config = config_of(name)
    config.max_position_embeddings = max(config.max_position_embeddings, context)
    save_empty_model(name, config, AutoModelForCausalLM, torch.bfloat16)
    save_tokenizer(name, [" ".join(WORDS * 8), *(f"{number} words" for number in range(2000))] * 2)


def longest(generate):
    """vLLM reads the prompt and samples two tokens. The rest is made up."""

    async def generate_longest(engine, request, watch=None):
        sampling = request.sampling
        completion = await generate(engine, replace(request, sampling=replace(sampling, max_tokens=2)))
        tokens = [*random.Random(request.seed).choices(range(10, 250), k=sampling.max_tokens - 1), sampling.stop_ids[0]]
        return replace(completion, token_ids=tokens, logprobs=[0.0] * len(tokens), finish_reason="stop")

    return generate_longest


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=SHAPES)
    parser.add_argument("kind", choices=["lora", "qlora"])
    parser.add_argument("overrides", nargs="*", help="of the command")
    parser.add_argument("--prompt-tokens", type=int, default=1024)
    parser.add_argument("--completion-tokens", type=int, default=1024)
    parser.add_argument("--samples", type=int, default=4)
    print(check_fit(torch.device("cuda:0"), **vars(parser.parse_args())))
