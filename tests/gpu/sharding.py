"""Strategies against one process. As a module, it is what each rank runs."""

import os
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import torch

from lightning_rollout import TransformersEngine
from tests import tiny
from tests.gpu import require, run_on_two_ranks
from tests.support import strategies


def check_strategies(device, cases):
    """On two ranks where there are two GPUs. With one, a strategy runs all its code but has nothing to gather.

    The control is a run with another seed.
    """
    ranks = min(2, torch.cuda.device_count()) if device.type == "cuda" else 2
    variants = {case.partition("+")[2] for case in cases} & {"lora", "dora", "bf16", "ppo", "8bit"}
    alone = ["one", "one+reseeded", *(f"one+{variant}" for variant in sorted(variants))]
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        strategies.save_model("llama")
        if ranks == 1:
            run_on_each_rank(device, [*alone, *cases])
        else:
            run_on_each_rank(device, alone)
            run_on_two_ranks(__name__, *cases)
        errors = {case: strategies.error_against_one_process(Path(), case) for case in cases}
        wrong = strategies.error_against_one_process(Path(), "one+reseeded")
    listed = ", ".join(f"{case} {error:.0e}" for case, error in errors.items())
    close = all(error < (0.15 if case.endswith(("bf16", "8bit")) else 1e-3) for case, error in errors.items())
    return require(
        close and wrong > 0.15, f"{ranks} rank(s), error in the update: {listed} (another seed: {wrong:.2f})"
    )


def run_on_each_rank(device, cases):
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    with strategies.started(TransformersEngine(buffer_bytes=50_000), "llama", device) as engine:
        gaps = strategies.run_cases(engine, "llama", cases, ranks, device)
    require(max(gaps.values()) < 0.05, f"logprob gaps {gaps}")


if __name__ == "__main__":
    own = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else tiny.CPU
    run_on_each_rank(own, sys.argv[1:])
