import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import torch

from lightning_rollout import TransformersEngine, VLLMEngine
from lightning_rollout.policy import prepare
from lightning_rollout.policy.fusion import fuse
from tests import strategies, tiny
from tests.gpu import MIB, require
from tests.gpu.engines import SMALL_VLLM
from tests.runs import fit, make_module


def check_gradients(device, kind, compiled=False):
    """Trees against padded rows, in fp32 and under bf16 autocast, at several pack sizes."""
    reference, policy = (tiny.make_model(kind).to(device) for _ in range(2))
    reference.eval().set_attn_implementation("eager")
    prepare.train_without_noise(policy)
    reason = prepare.enable_trees(policy, device)
    if compiled:
        fuse(policy)
    require(reason is None, f"no trees: {reason}")
    samples = tiny.make_samples(longest=200)
    expected = tiny.padded_gradient(reference, samples)
    exact = max(tiny.relative_error(tiny.packed_gradient(policy, samples, size), expected) for size in (600, 4096))
    with torch.autocast(device.type, torch.bfloat16, cache_enabled=False):
        mixed = tiny.relative_error(tiny.packed_gradient(policy, samples), expected)
    return require(exact < 1e-3 and mixed < 0.15, f"relative error {exact:.1e} in fp32, {mixed:.1e} in bf16")


def check_learning(device, make_engine):
    with tempfile.TemporaryDirectory() as folder:
        options = {"accelerator": device.type, "precision": "bf16-mixed", "default_root_dir": folder}
        run = fit(make_engine(), max_steps=20, gradient_clip_val=1.0, **options)
    before, after = (statistics.mean(step["reward"] for step in part) for part in (run.metrics[:2], run.metrics[-2:]))
    return require(after > before + 0.4, f"reward {before:.2f} to {after:.2f}")


def check_offload(device):
    """While the engine is awake, the trainer holds neither Adam's state nor its weights."""

    def note_memory(completion_ids):
        held.append(torch.cuda.memory_allocated(device))
        return tiny.low_tokens(completion_ids)

    module = make_module(tiny.make_model(hidden_size=2048, intermediate_size=16384, initializer_range=0.02))
    held, state = [], 3 * 4 * module.model.num_parameters()
    rollout = {"reward_funcs": note_memory, "offload": "all"}
    with tempfile.TemporaryDirectory() as folder:
        fit("transformers", module, rollout=rollout, accelerator="cuda", default_root_dir=folder)
    return require(max(held) < state / 10, f"{max(held) / MIB:.0f} MiB stay, of {state / MIB:.0f}")


def check_strategies(device, cases, engine="transformers"):
    """On two ranks where there are two GPUs. With one, a strategy runs all its code but has nothing to gather."""
    ranks = min(2, torch.cuda.device_count()) if device.type == "cuda" else 2
    alone = sorted({"+".join(["one", *set(case.split("+")[1:]) & {"lora", "bf16", "ppo"}]) for case in cases})
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        strategies.save_model("llama")
        if ranks == 1:
            run_on_each_rank(device, engine, [*alone, *cases])
        else:
            run_on_each_rank(device, "transformers", alone)
            launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
            subprocess.run([sys.executable, *launcher, "-m", __name__, engine, *cases], env=environment, check=True)
        if engine == "vllm":  # it samples other tokens, so only its logprobs can be compared
            return f"logprobs follow on {ranks} ranks"
        errors = {case: strategies.error_against_one_process(Path(), case) for case in cases}
    finding = f"{ranks} rank(s), error in the update: " + ", ".join(f"{k} {v:.0e}" for k, v in errors.items())
    return require(all(error < (0.15 if "bf16" in case else 1e-3) for case, error in errors.items()), finding)


def run_on_each_rank(device, engine_name, cases):
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    if engine_name == "vllm":
        engine = VLLMEngine(tensor_parallel_size=ranks, **SMALL_VLLM)
        gaps = strategies.run_cases(engine, "llama", cases, ranks, device)
    else:
        with strategies.started(TransformersEngine(buffer_bytes=50_000), "llama", device) as engine:
            gaps = strategies.run_cases(engine, "llama", cases, ranks, device)
    require(max(gaps.values()) < 0.05, f"logprob gaps {gaps}")


if __name__ == "__main__":
    own = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else tiny.CPU
    run_on_each_rank(own, sys.argv[1], sys.argv[2:])
