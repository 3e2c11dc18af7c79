import os
from contextlib import closing
from pathlib import Path

import torch
from peft import get_peft_model

from lightning_rollout import TransformersEngine, VLLMEngine, token_logprobs
from lightning_rollout.data.packing import Sample, pack
from lightning_rollout.memory import release_cached_memory
from lightning_rollout.policy import prepare
from lightning_rollout.records import Sampling
from tests import strategies, tiny
from tests.gpu import MIB, require

SMALL_VLLM = {"kv_cache_memory_bytes": 1 << 30, "gpu_memory_utilization": 0.1, "max_num_seqs": 16}
WIDER = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "initializer_range": 0.07}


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
        engine.sleep_level = 2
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


def cycles(model, record_routing=False, **arguments):
    """Yields vLLM and its samples after each of three changes to the weights, with a sleep between them."""
    prompts = [list(range(2, length)) for length in range(9, 60, 4)]
    with closing(VLLMEngine(**SMALL_VLLM | arguments)) as engine:
        engine.start(model, 128, torch.bfloat16, record_routing=record_routing)
        for version in range(3):
            tiny.perturb(model, 0.05)
            tiny.wake(engine, model, version)
            yield engine, tiny.generate(engine, prompts, Sampling(48))
            engine.sleep()


def follows(model, limit, **arguments):
    """The logprobs are those of the present weights, and not of the ones before."""
    gaps, stale, earlier = [], [], None
    for engine, completions in cycles(model, **arguments):
        gaps.append(tiny.logprob_gap(model, completions))
        stale += [tiny.logprob_gap(model, earlier)] if earlier else []
        earlier, served = completions, engine.serves_adapter
    finding = f"gap {max(gaps):.3f} (stale weights: {min(stale):.2f})"
    return require(max(gaps) < limit < min(stale) and served == hasattr(model, "peft_config"), finding)


def check_adapter(device):
    return follows(get_peft_model(tiny.make_model(**WIDER), strategies.lora()).to(device), 0.1, enable_lora=True)


def check_fp8(device):
    return follows(tiny.make_model("qwen3", **WIDER).to(device), 0.25, quantization="fp8")


@torch.no_grad()
def check_routing(device):
    """Following vLLM's routing must bring the trainer's logprobs closer to vLLM's."""
    model, gaps = tiny.make_model("qwen3_moe", **WIDER, num_experts=16).to(device), []
    prepare.enable_routing_replay(model, device)
    for _, completions in cycles(model, record_routing=True):
        (batch,) = pack([Sample([one], 0.0) for one in completions], Sampling(48), 1.0, 4096)
        batch = batch.to(device)
        replayed = (token_logprobs(model, batch) - batch.sampling_logprobs).abs().mean().item()
        batch.routed_experts = None
        gaps.append((replayed, (token_logprobs(model, batch) - batch.sampling_logprobs).abs().mean().item()))
    replayed, free = (sum(column) / len(gaps) for column in zip(*gaps, strict=True))
    return require(replayed < min(0.05, free), f"gap {replayed:.3f} with replay, {free:.3f} without")
