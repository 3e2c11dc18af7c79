"""A whole training step against TRL's, side by side: `python -m benchmarks.step`."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from benchmarks.random_models import SHAPES, save_random
from benchmarks.workload import MODEL, WORKED_EXAMPLES, Workload, build_prompts
from lightning_rollout.data.sources import load_table

# TRL's fastest on 2 CPU cores. On other hardware, give several and the fastest counts.
TRL_MICROBATCH = {"short": [16], "long": [4]}
# lightning-rollout tunes glibc's allocator by itself. TRL gets the same, so that it is no part of the ratio.
SAME_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


def run_side(job_file: Path) -> None:
    """In a process of its own, so that neither side inherits the other's threads or memory."""
    job = json.loads(job_file.read_text())
    workload, folder = Workload(**job["workload"]), str(job_file.parent)
    if job["microbatch"]:
        from benchmarks import trl_side

        steps = trl_side.run(workload, job["microbatch"], folder)
    else:
        from benchmarks import rollout_side

        steps = rollout_side.run(workload, folder)
    job_file.write_text(json.dumps(steps))


def measure(workload: Workload, microbatch: int | None) -> dict[str, float]:
    """Medians over the steps after the first. A step lasts from the end of the one before to its own."""
    with tempfile.TemporaryDirectory() as folder:
        job_file = Path(folder, "job.json")
        job_file.write_text(json.dumps({"workload": vars(workload), "microbatch": microbatch}))
        command = [sys.executable, "-m", "benchmarks.step", "--job", str(job_file)]
        process = subprocess.run(command, env=os.environ | SAME_ALLOCATOR, capture_output=True, text=True)
        if process.returncode:
            sys.exit(process.stdout[-4000:] + process.stderr[-8000:])
        steps: list[dict[str, Any]] = json.loads(job_file.read_text())
    timed = [step | {"seconds": step["ended"] - before["ended"]} for before, step in pairwise(steps)]
    medians = {name: statistics.median(step[name] for step in timed) for name in timed[0]}
    length = medians["completions/mean_length"]
    each = ", ".join(f"{step['seconds']:.2f}" for step in timed)
    side = f"TRL, micro-batch {microbatch}" if microbatch else "lightning-rollout"
    print(
        f"  {side:22}{medians['seconds']:7.2f} s ({each}), {length:.0f} tokens a completion",
        flush=True,
    )
    return medians


def compare(workload: Workload, trl_microbatches: list[int]) -> None:
    ours = measure(workload, None)
    phases = ("wake", "sync", "generate", "sleep", "train")
    seconds = ", ".join(f"{phase} {ours[f'time/{phase}']:.2f} s" for phase in phases)
    print(f"    {seconds}; {ours['prompt_tokens']:.0f} tokens a prompt", flush=True)
    best = min(measure(workload, size)["seconds"] for size in trl_microbatches)
    print(f"  {best / ours['seconds']:.2f} times as fast as TRL", flush=True)


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="openai/gsm8k", help="GSM8K's training split: a hub name or a file")
    parser.add_argument("--model", default=MODEL, help=f"a hub name, a folder, or random weights: {', '.join(SHAPES)}")
    parser.add_argument("--tokenizer", default=MODEL, help="for random weights")
    parser.add_argument("--engine", choices=["vllm", "transformers"], default="vllm")
    parser.add_argument("--engine-args", type=json.loads, default={}, help="JSON, for vLLM on both sides")
    parser.add_argument("--compile-layers", action="store_true", help="on our side only")
    parser.add_argument("--prompts", type=int, default=32 if on_gpu else 4, help="a step, with 8 samples each")
    parser.add_argument("--tokens", type=int, default=512 if on_gpu else 128, help="the longest completion")
    parser.add_argument("--workloads", nargs="+", choices=list(WORKED_EXAMPLES), default=list(WORKED_EXAMPLES))
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    parser.add_argument("--trl-microbatch", type=int, nargs="+", choices=[2**power for power in range(9)])
    parser.add_argument("--job", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        return run_side(options.job)
    problems = list(load_table(options.data, "benchmark", "question", "answer", "main", "train").rows.values())
    hardware = torch.cuda.get_device_name() if on_gpu else f"{len(os.sched_getaffinity(0))} CPU cores"
    print(f"{options.model} on {hardware}; TRL {version('trl')}, torch {version('torch')}")
    with tempfile.TemporaryDirectory() as folder:
        model = save_random(options.model, options.tokenizer, folder) if options.model in SHAPES else options.model
        for name in options.workloads:
            print(f"{name} prompts", flush=True)
            steps = options.steps + 1
            rows = build_prompts(problems, name, steps * options.prompts)
            compare(
                Workload(
                    model,
                    rows,
                    steps,
                    options.prompts,
                    options.tokens,
                    options.engine,
                    options.engine_args,
                    options.compile_layers,
                ),
                options.trl_microbatch or ([16, 32] if on_gpu else TRL_MICROBATCH[name]),
            )


if __name__ == "__main__":
    main()
