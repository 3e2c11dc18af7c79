"""The checks that need a GPU: `python -m tests.gpu_check`. They use random models, and no network.

Without a GPU the same checks run on the CPU, through shared memory.
"""

import hashlib
import logging
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import torch

from lightning_rollout import TransformersEngine, VLLMEngine
from lightning_rollout.memory import release_cached_memory
from lightning_rollout.policy import prepare
from lightning_rollout.records import Sampling
from lightning_rollout.weights.shards import Shard
from lightning_rollout.weights.staging import WeightReceiver, WeightSender
from tests import tiny
from tests.runs import fit

MIB = 1 << 20
SYNCS_TIMED = 5


def require(condition, finding):
    if not condition:
        raise AssertionError(finding)
    return finding


def seconds(action, device):
    def once():
        began = time.perf_counter()
        action()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - began

    return statistics.median(once() for _ in range(SYNCS_TIMED))


def digests(tensors):
    return {name: hashlib.sha256(tensor.view(torch.uint8).cpu().numpy()).digest() for name, tensor in tensors.items()}


def receive_and_digest(device, pipe):
    def destination(name, shape, dtype):
        if name not in live:
            live[name] = torch.empty(shape, dtype=dtype, device=device)
        return live[name]

    live, receiver = {}, WeightReceiver(device)
    pipe.send(receiver.address)
    receiver.accept()
    for _ in range(SYNCS_TIMED + 1):
        list(receiver.receive(destination))
    pipe.send(digests(live))


def check_transfer(device):
    """Another process gets every bit, with tensors smaller and larger than a buffer."""
    buffer_bytes = (128 if device.type == "cuda" else 16) * MIB
    sizes = [3, 1001, buffer_bytes + 7, *[buffer_bytes // 6 + 1] * 40]
    weights = {str(place): torch.randn(size, device=device, dtype=torch.bfloat16) for place, size in enumerate(sizes)}
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=receive_and_digest, args=(device, theirs), daemon=True)
    child.start()
    theirs.close()
    with closing(WeightSender(ours.recv(), device, buffer_bytes)) as sender:
        sync = seconds(lambda: sender.send(Shard.whole(name, one, one.dtype) for name, one in weights.items()), device)
        # New values, cast on the way and still being computed: a missing fence would send old ones.
        fresh = {name: torch.randn_like(one, dtype=torch.float32) for name, one in weights.items()}
        sender.send(Shard.whole(name, one, torch.bfloat16) for name, one in fresh.items())
        same = ours.recv() == digests({name: one.bfloat16() for name, one in fresh.items()})
        child.join()
    require(same, "the bits differ")
    source = torch.cat(list(weights.values()))
    target, gigabytes = source.clone(), source.nbytes / 1e9
    copy = seconds(lambda: target.copy_(source), device)
    return f"{gigabytes:.2f} GB bit for bit; sync {gigabytes / sync:.1f} GB/s, plain copy {gigabytes / copy:.1f} GB/s"


def used_bytes(engine, device):
    """On a GPU, by all processes. On a CPU, by the engine's."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return total - free
    total, pids = 0, [engine.process.pid]
    for pid in pids:
        total += int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        pids += [child for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split()]
    return total


def check_sleep_and_sync(device, make_engine):
    """Sleep frees the weights, logprobs follow the trainer, and 50 cycles leave memory where it was."""
    width = 2048 if device.type == "cuda" else 768
    shape = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 4, "vocab_size": 8192}
    model = tiny.make_model(**shape, num_attention_heads=8, head_dim=64, initializer_range=0.02).to(device)
    weight_bytes = 2 * model.num_parameters()
    prompts, asleep, freed = [list(range(2, length)) for length in (9, 70)], [], []
    with closing(make_engine()) as engine:
        engine.start(model, max_model_len=128, dtype=torch.bfloat16, reserved_bytes=8 * weight_bytes)
        for cycle in range(55):
            tiny.perturb(model, 0.02 if cycle in (2, 54) else 0.0)
            tiny.wake(engine, model, cycle)
            completions = tiny.generate(engine, prompts, Sampling(16 if cycle in (2, 54) else 1))
            gap = tiny.logprob_gap(model, completions)
            require(gap < 0.1, f"a logprob gap of {gap:.3f} in cycle {cycle}")
            release_cached_memory(device)
            awake = used_bytes(engine, device)
            engine.sleep()
            asleep.append(used_bytes(engine, device))
            freed.append(awake - asleep[-1])
        stale = tiny.logprob_gap(
            tiny.make_model(**shape, num_attention_heads=8, head_dim=64, initializer_range=0.02), completions
        )
        sleeps = device.type == "cuda" or isinstance(engine, TransformersEngine)  # vLLM ignores sleep on a CPU
    growth = min(asleep[-6:]) - min(asleep[4:10])
    finding = (
        f"gap {gap:.3f} (stale weights: {stale:.2f}); sleep frees {min(freed) / MIB:.0f} MiB "
        f"(weights: {weight_bytes / MIB:.0f}); {growth / MIB:+.0f} MiB over 50 syncs"
    )
    return require(stale > 0.25 and growth < 32 * MIB and (not sleeps or min(freed) > 0.9 * weight_bytes), finding)


def check_gradients(device, kind):
    """Trees against padded rows, in fp32 and under bf16 autocast, at several pack sizes."""
    torch.compiler.reset()
    reference, policy = (tiny.make_model(kind).to(device) for _ in range(2))
    reference.eval().set_attn_implementation("eager")
    prepare.train_without_noise(policy)
    reason = prepare.enable_trees(policy, device)
    require(reason is None, f"no trees: {reason}")
    samples = tiny.make_samples(longest=200)
    expected = tiny.padded_gradient(reference, samples)
    exact = max(tiny.relative_error(tiny.packed_gradient(policy, samples, size), expected) for size in (600, 4096))
    with torch.autocast(device.type, torch.bfloat16, cache_enabled=False):
        mixed = tiny.relative_error(tiny.packed_gradient(policy, samples), expected)
    return require(exact < 1e-3 and mixed < 0.15, f"relative error {exact:.1e} in fp32, {mixed:.1e} in bf16")


def check_learning(device, make_engine):
    torch.compiler.reset()
    with tempfile.TemporaryDirectory() as folder:
        options = {"accelerator": device.type, "precision": "bf16-mixed", "default_root_dir": folder}
        run = fit(make_engine(), max_steps=20, gradient_clip_val=1.0, **options)
    before, after = (statistics.mean(step["reward"] for step in part) for part in (run.metrics[:2], run.metrics[-2:]))
    return require(after > before + 0.4, f"reward {before:.2f} to {after:.2f}")


def main():
    # The allocator setting that most often breaks CUDA IPC and sleep.
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda:0" if on_gpu else "cpu")
    print(f"{torch.cuda.get_device_name() if on_gpu else 'NO GPU: running on the CPU'}, torch {torch.__version__}")
    checks = [("transfer", check_transfer, ())]
    checks += [(f"gradients, {kind}", check_gradients, (kind,)) for kind in ("llama", "qwen3", "gemma2", "gpt2")]
    for engine in [TransformersEngine, *([VLLMEngine] if find_spec("vllm") else [])]:
        checks += [(f"sleep and sync, {engine.name}", check_sleep_and_sync, (engine,))]
        checks += [(f"learning, {engine.name}", check_learning, (engine,))]
    failed = 0
    for name, check, arguments in checks:
        began = time.perf_counter()
        try:
            outcome = f"ok    {name}: {check(device, *arguments)}"
        except Exception as error:
            traceback.print_exc()
            failed, outcome = failed + 1, f"FAIL  {name}: {error}"
        print(f"{outcome} ({time.perf_counter() - began:.0f} s)", flush=True)
    print(f"{len(checks) - failed} of {len(checks)} checks hold" + ("" if on_gpu else " on the CPU. No CUDA code ran."))
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
