import os
from contextlib import closing
from pathlib import Path

import torch

from lightning_rollout import TransformersEngine, VLLMEngine
from lightning_rollout.records import Sampling
from lightning_rollout.utils.memory import release_cached_memory
from tests import tiny
from tests.gpu import MIB, ON_THE_STUB, require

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
    """Sleep frees the weights, logprobs follow the trainer, and many cycles leave memory where it was."""
    width, syncs = (768, 10) if ON_THE_STUB else (2048, 50) if device.type == "cuda" else (768, 50)
    shape = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 4, "vocab_size": 8192}
    shape |= {"num_attention_heads": 8, "head_dim": 64, "initializer_range": 0.02}
    model = tiny.make_model(**shape).to(device)
    weight_bytes, last = 2 * model.num_parameters(), syncs + 4
    prompts, asleep, freed = [list(range(2, length)) for length in (9, 70)], [], []
    with closing(make_engine()) as engine:
        engine.sleep_level = 2
        engine.start(model, 128, torch.bfloat16, reserved_bytes=8 * weight_bytes, max_sequences=len(prompts))
        for cycle in range(last + 1):
            if changes := cycle in (2, last):
                tiny.perturb(model, 0.02)
            tiny.wake(engine, model, cycle)
            completions = tiny.generate(engine, prompts, Sampling(8 if changes else 1))
            gap = tiny.logprob_gap(model, completions)
            require(gap < 0.1, f"a logprob gap of {gap:.3f} in cycle {cycle}")
            release_cached_memory(device)
            awake = used_bytes(engine, device)
            engine.sleep()
            asleep.append(used_bytes(engine, device))
            freed.append(awake - asleep[-1])
        sleeps = device.type == "cuda" or isinstance(engine, TransformersEngine)  # vLLM ignores sleep on a CPU
    stale = tiny.logprob_gap(tiny.make_model(**shape), completions)
    growth = min(asleep[-4:]) - min(asleep[4:8])
    finding = (
        f"gap {gap:.3f} (stale weights: {stale:.2f}); sleep frees {min(freed) / MIB:.0f} MiB "
        f"(weights: {weight_bytes / MIB:.0f}); {growth / MIB:+.0f} MiB over {syncs} syncs"
    )
    return require(stale > 0.25 and growth < 32 * MIB and (not sleeps or min(freed) > 0.9 * weight_bytes), finding)


def check_fp8(device):
    """The logprobs are those of the present weights, and not of the ones before."""
    model, prompts = tiny.make_model("qwen3", **WIDER).to(device), [list(range(2, end)) for end in range(9, 60, 4)]
    gaps, stale, earlier = [], [], None
    with closing(VLLMEngine(quantization="fp8")) as engine:
        engine.start(model, 128, torch.bfloat16, max_sequences=len(prompts))
        for version in range(3):
            tiny.perturb(model, 0.05)
            tiny.wake(engine, model, version)
            completions = tiny.generate(engine, prompts, Sampling(48))
            engine.sleep()
            gaps.append(tiny.logprob_gap(model, completions))
            if earlier:
                stale.append(tiny.logprob_gap(model, earlier))
            earlier = completions
    return require(max(gaps) < 0.25 < min(stale), f"gap {max(gaps):.3f} (stale weights: {min(stale):.2f})")
