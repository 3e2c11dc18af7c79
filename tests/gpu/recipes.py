"""The shipped recipes at their real sizes and settings: do they fit the card? For the stub's mode "count".

vLLM runs with its compiler and CUDA graphs, and samples two tokens for each request. The rest of each completion is
made up, so that the trainer gets sequences of every length that the recipe allows.
"""

import ctypes
import gc
import mmap
import random
import tempfile
import threading
from contextlib import ExitStack, chdir, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from unittest import mock

import httpx
import lightning as L
import torch
from torch import distributed
from torch.distributed.checkpoint.utils import _DistWrapper
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoProcessor,
)

from lightning_rollout.engines import ColocatedEngine
from lightning_rollout.train import assemble
from lightning_rollout.utils.memory import release_cached_memory
from lightning_rollout.utils.ranks import Ranks
from tests.gpu import GIB, require
from tests.gpu.example import gsm8k_lines
from tests.gpu.real_sizes import config_of, save_empty_model, save_tokenizer, without_checks_of_values
from tests.gpu_sim import VISION_MODEL
from tests.stub_gpu.counts import Counts, take_peak
from tests.stub_gpu.shims.aten import compute_integers_on_cpu
from tests.support.configs import settings_of
from tests.support.serving import wait_for

ON_GSM8K = ["data.train=rows.jsonl"]
OVERRIDES = {
    "calculator": [],
    "colours": [],
    "dapo_math": [*ON_GSM8K, "data.prompt_key=question", "data.answer_key=answer"],
    "endpoint": ["data.train.port=0", "+data.train.api_key=key", "data.val=few.jsonl", "data.prompt_key=question"],
    "gsm8k": ON_GSM8K,
    "gsm8k_lora": ON_GSM8K,
    "last_word": [],
    "ppo_sentiment": [],
    "recall": [],
}
ONE_OF_EIGHT = ["model.name=Qwen/Qwen2.5-7B-Instruct", "trainer=fsdp", "trainer.devices=1", "+trainer.num_nodes=8"]
FULL_7B = ["model.name=Qwen/Qwen2.5-7B-Instruct", "model.optimizer=adamw_8bit"]
FULL_7B += ["data.prompts_per_step=4", "rollout.max_completion_length=4096", "rollout.offload=null"]


def by_chance(completion_ids, **_):
    """So that every sample has an advantage, and is trained on."""
    return [random.Random(sum(ids)).random() for ids in completion_ids]


def runs_out_of_memory():
    """By a byte more than is free."""
    allocate, start = ctypes.CDLL("libcuda.so.1").cudaMalloc, ctypes.c_void_p()
    return allocate(ctypes.byref(start), ctypes.c_size_t(torch.cuda.mem_get_info()[0] + 1)) != 0


class Watcher(L.Callback):
    def __init__(self):
        self.validated_with_gradients = self.runs_out = False
        self.counts = []
        self.fragmented = 0
        self.longest = 0

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        turns = [turn for group in batch.groups for episode in group.episodes for turn in episode.turns]
        self.longest = max([self.longest, *(len(turn.prompt_ids) + len(turn.token_ids) for turn in turns)])

    def on_validation_start(self, trainer, module):
        self.validated_with_gradients |= any(weight.grad is not None for weight in module.parameters())

    def on_validation_end(self, *_):
        """The cache was emptied for the engine's wake."""
        self.fragmented = max(self.fragmented, torch.cuda.memory_reserved() - torch.cuda.memory_allocated())

    def on_before_optimizer_step(self, *_):
        self.counts.append(Counts.now(all_processes=True))

    def on_train_end(self, trainer, module):
        """The controls: the card does run out, and weights that visit the host are counted."""
        self.peak = take_peak()
        self.runs_out = runs_out_of_memory()
        module.zero_grad()
        release_cached_memory(module.device)
        engine, before = trainer.callbacks[0].engine, Counts.now(all_processes=True)
        self.engine_weights = 2 * module.model.num_parameters()
        engine.wake_weights()
        engine.sleep_level = 1
        engine.sleep()
        self.moved_at_level_1 = Counts.now(all_processes=True).since(before).bytes_to_host


def check_recipe(device, name, one_of_eight=False, changes=()):
    """Three steps of two batches, a validation between two of those, a checkpoint, and a step after a resume."""
    compute_integers_on_cpu()
    overrides = [f"experiment={name}", *OVERRIDES[name], "trainer.enable_progress_bar=false", *changes]
    overrides += ONE_OF_EIGHT if one_of_eight else []
    accumulates = name != "ppo_sentiment"  # which has several updates for each rollout instead
    overrides += [f"trainer.accumulate_grad_batches={1 + accumulates}", "trainer.val_check_interval=3"]
    steps = 3 if accumulates else 4
    overrides.append(f"callbacks.model_checkpoint.every_n_train_steps={steps}")
    with tempfile.TemporaryDirectory() as folder, chdir(folder), ExitStack() as stand_ins:
        stand_ins.enter_context(without_checks_of_values())
        stand_ins.enter_context(mock.patch.object(ColocatedEngine, "generate", lengthened(ColocatedEngine.generate)))
        stand_ins.enter_context(first_of_eight_ranks() if one_of_eight else checkpoints_without_values())
        write_inputs(settings_of(*overrides))
        first = run(overrides, steps)
        second = run(overrides, steps + 1, "checkpoints/last.ckpt")
    peak, total = max(first.peak, second.peak), torch.cuda.mem_get_info(device)[1]
    moved = first.counts[-1].since(first.counts[-2]).bytes_to_host
    finding = (
        f"{peak / GIB:.1f} of {total / GIB:.1f} GiB at the peak, with {first.budget} tokens in a micro-batch "
        f"and {first.longest} in the longest sequence; "
        f"{first.fragmented / GIB:.2f} fragmented at a wake; "
        f"{moved / GIB:.2f} go to the host in a step (at sleep level 1: {first.moved_at_level_1 / GIB:.2f})"
    )
    require(first.fragmented < 1.25 * GIB, finding)
    require(len(first.counts) == steps and len(second.counts) == 1, "the resumed run did not take just the next step")
    require(first.validated_with_gradients or not accumulates, "no validation fell between accumulated batches")
    return require(
        first.runs_out and first.moved_at_level_1 - moved > 0.9 * first.engine_weights, f"{finding}. {first.sizes}"
    )


def run(overrides, steps, checkpoint=None):
    settings = settings_of(*overrides, f"trainer.max_steps={steps}")
    rewards = settings["rollout"]["reward_funcs"] or []
    settings["rollout"]["reward_funcs"] = [
        *(rewards if isinstance(rewards, list) else [rewards]),
        f"{__name__}:by_chance",
    ]
    trainer, model, data, rollout = assemble(settings, Path())
    trainer.callbacks.append(watcher := Watcher())
    take_peak()
    with outside_agents(data.endpoint):
        trainer.fit(model, datamodule=data, ckpt_path=checkpoint)
    watcher.budget, watcher.sizes = rollout.run.fitting.budget.tokens, rollout.engine.sizes
    del trainer, model, data, rollout
    gc.collect()
    release_cached_memory(torch.device("cuda"))
    return watcher


def write_inputs(settings):
    """Models go into folders of the names that the recipe loads."""
    lines, name = gsm8k_lines(), settings["model"]["name"]
    Path("rows.jsonl").write_text("\n".join(lines))
    Path("few.jsonl").write_text("\n".join(lines[:16]))
    if name == VISION_MODEL:
        config, processor = AutoConfig.from_pretrained(name), AutoProcessor.from_pretrained(name)
        save_empty_model(name, config, AutoModelForImageTextToText)
        processor.save_pretrained(name)
        return
    in_bf16 = settings["model"]["peft_config"] or settings["model"]["optimizer"]
    dtype = torch.bfloat16 if in_bf16 else torch.float32  # as it is loaded, and so not copied
    save_empty_model(name, config_of(name), AutoModelForCausalLM, dtype)
    save_tokenizer(name, lines)
    if isinstance(rewards := settings["rollout"]["reward_funcs"], dict):
        save_empty_model(rewards["name"], AutoConfig.for_model("distilbert"), AutoModelForSequenceClassification)
        save_tokenizer(rewards["name"], lines)


def lengthened(generate):
    async def generate_lengthened(engine, request, watch=None):
        most, stop_ids = request.sampling.max_tokens, request.sampling.stop_ids
        completion = await generate(
            engine, replace(request, sampling=replace(request.sampling, max_tokens=min(2, most)))
        )
        generator = random.Random(request.seed)
        length = most if generator.random() < 1 / 16 else generator.randint(1, max(1, most // 4))
        tokens = [*generator.choices(range(300, 700), k=length - 1), stop_ids[0]]
        return replace(completion, token_ids=tokens, logprobs=[0.0] * length, finish_reason="stop")

    return generate_lengthened


@contextmanager
def outside_agents(endpoint):
    def act():
        address = wait_for(lambda: endpoint.url, 600).removesuffix("/v1")
        question = {"model": "any", "messages": [{"role": "user", "content": "How many?"}], "n": 8}
        with httpx.Client(base_url=address, headers={"Authorization": "Bearer key"}, timeout=600) as client:
            for task in range(64):
                reply = client.post("/v1/chat/completions", json=question).raise_for_status().json()
                for run in range(8):
                    feedback = {"reward": run, "msg_ids": [f"{reply['id']}:{run}"], "task_id": str(task), "run_id": run}
                    client.post("/feedback", json=feedback).raise_for_status()
                client.post("/commit").raise_for_status()

    def act_until_it_closes():
        with suppress(httpx.HTTPError):
            act()

    if endpoint:
        threading.Thread(target=act_until_it_closes, daemon=True).start()
    yield


@contextmanager
def checkpoints_without_values():
    """Their files are holes, and are mapped to be read. A real one would not fit this machine's memory."""
    save, load = torch.save, torch.load

    def save_shapes(state, file, **options):
        if not str(getattr(file, "name", "")).endswith(".ckpt"):
            return save(state, file, **options)
        with torch.serialization.skip_data():
            save(state, file.name)

    def load_mapped(file, **options):
        name = str(getattr(file, "name", ""))
        return load(name, mmap=True, **options) if name.endswith(".ckpt") else load(file, **options)

    shared = torch.serialization.set_default_mmap_options(mmap.MAP_SHARED)  # a private map cannot exceed the memory
    with shared, mock.patch("torch.save", save_shapes), mock.patch("torch.load", load_mapped):
        yield


class Echo(Ranks):
    """Eight ranks that all do what this one does."""

    def __init__(self):
        super().__init__()
        self.size = 8

    def gather(self, value):
        return [value] * self.size

    def exchange(self, parcels):
        return list(parcels)


@contextmanager
def first_of_eight_ranks():
    """Torch's fake process group allocates what a real one does, and moves nothing."""

    def alone(*_):
        return _DistWrapper(None, use_dist=False, coordinator_rank=0)

    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    with (
        mock.patch.dict("os.environ", NODE_RANK="0", LOCAL_RANK="0"),
        mock.patch("lightning_rollout.utils.ranks._team", lambda *_: Echo()),
        # The checkpoint has this rank's shards alone.
        mock.patch("torch.distributed.checkpoint.state_dict_saver._DistWrapper", alone),
        mock.patch("torch.distributed.checkpoint.state_dict_loader._DistWrapper", alone),
        mock.patch("torch.distributed.checkpoint.default_planner._validate_global_plan", lambda *_: []),
    ):
        yield
