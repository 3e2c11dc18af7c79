"""Scripts for two ranks. Each runs many cases on one engine, since starting processes takes most of the time."""

import json
import os
import signal
import sys
from contextlib import closing
from itertools import count
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import torch
from peft import get_peft_model
from torch import distributed

from lightning_rollout import (
    PolicyModule,
    RayEngine,
    TransformersEngine,
    VLLMEngine,
    reference_logprobs,
    token_logprobs,
)
from lightning_rollout.data.packing import pack
from lightning_rollout.errors import RolloutError
from lightning_rollout.records import Request, Sampling
from lightning_rollout.strategies import sharding
from lightning_rollout.weights.export import Export
from lightning_rollout.weights.staging import WeightSender
from tests import tiny
from tests.runs import fit
from tests.support import strategies
from tests.support.samplers import Curriculum
from tests.support.strategies import load, run_cases, started
from tests.tiny import CPU

RANK = int(os.environ.get("RANK", os.environ.get("SLURM_PROCID", 0)))


def report(name, value):
    Path(f"{name}-{RANK}.json").write_text(json.dumps(value))


def train_then_die_while_saving(*cases):
    with started(TransformersEngine(buffer_bytes=5000), "moe", record_routing=True) as engine:
        gaps = run_cases(engine, "moe", [case for case in cases if case.endswith("moe")], 2)
    with started(TransformersEngine(buffer_bytes=5000), "hybrid") as engine:
        gaps |= run_cases(engine, "hybrid", [case for case in cases if case.endswith("hybrid")], 2)
    with started(TransformersEngine(buffer_bytes=5000), "llama") as engine:
        report("gaps", gaps | run_cases(engine, "llama", [case for case in cases if case not in gaps], 2))
        report("loading", {name: loading(engine, name) for name in ("fsdp2", "fsdp", "zero3")})
        trainer = fit(engine, PolicyModule("llama", 0.1), **two_ranks("fsdp2")).trainer
        # The shards are written by then, and the rest of the checkpoint is not.
        with mock.patch("torch.save", lambda *_: os.kill(os.getpid(), signal.SIGKILL)):
            trainer.save_checkpoint("fsdp2/step=1.ckpt")


def images():
    """One rank has the only image, so the other's passes would skip the image encoder."""
    from tests.support.images import even_tokens, make_model, make_processor, picture

    processor, found = make_processor(), {}
    rows = [{"prompt": "What colour?", "image": picture("red")}, {"prompt": "Any colour?"}]
    (engine := TransformersEngine()).start(make_model(), 256, processor=processor)
    with closing(engine):
        for name in ("ddp", "fsdp2"):
            module, data = (
                PolicyModule(make_model(), 1e-2, tokenizer=processor),
                {"train": rows, "chat": True},
            )
            run = fit(engine, module, data, {"reward_funcs": even_tokens}, **two_ranks(name))
            found[name] = [run.metrics[-1][key] for key in (strategies.GAP, "entropy")]
    report("images", found)


def two_ranks(name):
    return {"devices": 2, "strategy": strategies.make_strategy(name, CPU)}


def loading(engine, name):
    """The share of the model that this rank has when sharding begins, and how far the reference is from the base."""

    def measure(module):
        own = [one for name, one in module.model.named_parameters() if "lora_" not in name]
        held = sum(one.untyped_storage().nbytes() + one.share.nbytes for one in own)
        found["share"] = held / sum(one.numel() * 4 for one in own)
        sharding.shard_model(module)

    found, module = {}, PolicyModule("llama", 0.1, peft_config=strategies.lora())
    with mock.patch("lightning_rollout.module.shard_model", measure):
        fit(engine, module, **two_ranks(name))
    (microbatch,) = pack(tiny.make_samples(longest=9), Sampling(1), 1.0, 4096)
    with torch.no_grad():
        base = token_logprobs(load("llama"), microbatch)
        found["reference"] = (reference_logprobs(module.model, microbatch) - base).abs().max().item()
        found["policy"] = (token_logprobs(module.model, microbatch) - base).abs().max().item()
    return found


def resume_then_fail(*cases):
    with started(TransformersEngine(buffer_bytes=5000), "llama") as engine:
        report("resumed", run_cases(engine, "llama", cases, 2))
        report(
            "recovered",
            {"killed": killed_and_restarted(engine)}
            | {name: one_bad_gradient(engine, name) for name in ("ddp", "fsdp2", "fsdp")},
        )
        report("sampled", with_a_sampler(engine))
        faults = (bad_reward, wrong_weights, bad_gradient_zero2, bad_gradient_zero3, killed_mid_sync)
        failures = {fault.__name__: failure(fault, engine) for fault in faults}
    report("failures", failures)


def with_a_sampler(engine):
    """Its choices use randomness that differs between the ranks."""

    class Unseeded(Curriculum):
        def next(self, count, rng):
            return super().next(count, np.random.default_rng([RANK, len(self.chosen)]))

    def run(staleness, **options):
        rollout = {"max_staleness": staleness, "group_transform": lambda group: group}
        return fit(engine, PolicyModule("llama"), {"sampler": Unseeded()}, rollout, **two_ranks("fsdp2"), **options)

    found = {}
    for staleness in (0, 1):
        first = run(staleness)
        first.trainer.save_checkpoint(f"sampled-{staleness}.ckpt")
        second = run(staleness, ckpt_path=f"sampled-{staleness}.ckpt", max_steps=4)
        groups = [group for one in (first, second) for _, batch in one.batches for group in batch.groups]
        trained = [(group.prompt.index, [episode.reward for episode in group.episodes]) for group in groups]
        found[staleness] = {"trained": trained, "observed": getattr(second.data.sampler, "observed", None)}
    return found


def failure(fault, engine):
    try:
        fault(engine)
    except RolloutError as error:
        return f"{type(error).__name__}: {error}"


def bad_reward(engine):
    def only_on_rank_1(completion_ids):
        return [1 / (1 - RANK)] * len(completion_ids)

    fit(engine, PolicyModule("llama"), rollout={"reward_funcs": only_on_rank_1}, **two_ranks("fsdp2"))


def wrong_weights(engine):
    """One token in twenty would not move a mean over all engines past the limit."""
    weights, generate = Export.weights, engine.generate

    def scrambled(*args, **kwargs):
        return (shard._replace(values=shard.values.flip(0)) for shard in weights(*args, **kwargs))

    async def briefly(request, watch):
        return await generate(Request(request.prompt_ids, Sampling(2 if RANK else 40), request.seed))

    with (
        mock.patch.object(Export, "weights", scrambled if RANK else weights),
        mock.patch.object(engine, "generate", briefly),
    ):
        fit(engine, PolicyModule("llama"), rollout={"num_generations": 16}, **two_ranks("ddp"))


def killing_in_syncs(engine, numbers):
    """The second rank's engine."""
    send, syncs = WeightSender.send, count()

    def killing(sender, shards, group):
        def after_five(doomed):
            for place, shard in enumerate(shards):
                if place == 5 and RANK and doomed:
                    psutil.Process(engine.process.pid).children()[0].kill()
                yield shard

        send(sender, after_five(next(syncs) in numbers), group)

    return mock.patch.object(WeightSender, "send", killing)


def killed_mid_sync(engine):
    engine.max_restarts = 1
    with killing_in_syncs(engine, range(9)):
        fit(engine, PolicyModule("llama"), **two_ranks("fsdp2"))


def killed_and_restarted(engine):
    """In a sync and then in generation, with all the trainer's state offloaded. Returns whether nothing changed."""
    generate, calls = engine.generate, count()

    async def killing(*args):
        if next(calls) == 10 and RANK:
            psutil.Process(engine.process.pid).children()[0].kill()
        return await generate(*args)

    def tokens():
        run = fit(engine, PolicyModule("llama", 1e-2), rollout={"offload": "all"}, max_steps=3, **two_ranks("fsdp2"))
        return [episode.token_ids for episode in run.episodes]

    unbroken = tokens()
    with killing_in_syncs(engine, [0]), mock.patch.object(engine, "generate", killing):
        return tokens() == unbroken and next(calls) > 24 * RANK


class Overflows(PolicyModule):
    def loss(self, microbatch):
        return super().loss(microbatch) * (torch.inf if RANK and self.global_step == 1 else 1)


def one_bad_gradient(engine, name):
    run = fit(engine, Overflows("llama", 1e-2), max_steps=3, gradient_clip_val=1.0, **two_ranks(name))
    return [metrics["skipped_update"] for metrics in run.metrics] == [0, 1, 0]


def bad_gradient_zero2(engine):
    one_bad_gradient(engine, "zero2")


def bad_gradient_zero3(engine):
    one_bad_gradient(engine, "zero3")


def tensor_parallel(*cases):
    distributed.init_process_group("gloo")
    engine = VLLMEngine(enable_lora=True, tensor_parallel_size=2, kv_cache_memory_bytes=1 << 26, buffer_bytes=20_000)
    engine.start(get_peft_model(load("llama"), strategies.lora()), 64)
    with closing(engine):
        gaps = run_cases(engine, "llama", cases, 2)
        processes = psutil.Process().children(recursive=True)
        shared = {
            one.path for process in processes for one in process.memory_maps() if one.path.startswith("/dev/shm/")
        }
        if not RANK:
            next(one for one in reversed(processes) if "Worker" in one.name()).kill()
        run = fit(engine, PolicyModule("llama"), **two_ranks("ddp"))
    left = [path for path in shared if Path(path).exists()]
    report("parallel", {"gaps": gaps, "rows": run.rows, "shared": len(shared), "left": left})


def across_nodes(address):
    """Two machines of one rank each, with colocated engines and then with Ray's."""
    with started(TransformersEngine(), "llama") as engine:
        gaps = run_cases(engine, "llama", ["fsdp2"], 1, num_nodes=2)
        data, options = {"train": tiny.make_rows(40), "shuffle": False}, {"num_nodes": 2, "max_steps": 4}
        partial = fit(engine, PolicyModule("llama"), data, {"max_staleness": 2}, strategy="ddp", **options)
    on_ray = RayEngine(2, address, backend="transformers", buffer_bytes=5000)
    gaps |= run_cases(on_ray, "llama", ["zero3"], 1, num_nodes=2)
    report("nodes", {"gaps": gaps, "rows": partial.rows})


def without_a_shared_disk():
    """Two machines of one rank each, for which `disk` is two folders."""

    def run(name, module, **options):
        strategy = strategies.make_strategy(name, CPU)
        strategy.config["checkpoint"] = {"use_node_local_storage": True}
        strategy.initial_scale_power = 22  # which overflows until it has been halved a few times
        return fit(engine, module, strategy=strategy, num_nodes=2, **options)

    with started(TransformersEngine(), "llama") as engine:
        run("zero3", PolicyModule("llama", 1e-2)).trainer.save_checkpoint("disk/run.ckpt")
        resumed = run("zero3", PolicyModule("llama", 1e-4), ckpt_path="disk/run.ckpt", max_steps=3)
        # DeepSpeed asks for hardware that only makes fp16 faster.
        with mock.patch("deepspeed.accelerator.cpu_accelerator.CPU_Accelerator.is_fp16_supported", lambda _: True):
            halved = run("zero2", PolicyModule("llama"), precision="16-true", max_steps=12)
    found = {
        "steps": [step for step, _ in resumed.batches],
        "rate": resumed.trainer.optimizers[0].param_groups[0]["lr"],
        "skipped": [metrics["skipped_update"] for metrics in halved.metrics],
    }
    report("apart", found)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
