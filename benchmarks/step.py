"""A whole training step against TRL's, side by side: `python -m benchmarks.step`."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.meters import matrix_rate, peak_memory
from benchmarks.random_models import NAMES, save_random
from benchmarks.tool_user import save_tool_user
from benchmarks.workload import MODEL, Workload, build_prompts
from lightning_rollout.data.sources import load_table
from lightning_rollout.utils.memory import CACHING_ALLOCATOR


class Case(NamedTuple):
    trl_microbatch: int  # its fastest on 2 CPU cores. On other hardware, give several and the fastest counts.
    shots: int = 0  # worked examples in each prompt
    engine: str = "vllm"
    lora: bool = False
    tools: bool = False
    model: str | None = None
    prompts: int | None = None
    tokens: int | None = None
    budget: int | None = None  # our `max_tokens_per_microbatch`


CASES = {
    "short": Case(16),
    "long": Case(4, shots=4),
    "tools": Case(4, tools=True, tokens=1024),
    "transformers": Case(16, engine="transformers"),
    "lora": Case(8, lora=True),
    "context": Case(1, shots=45, model="qwen2-20m", prompts=1, tokens=256, budget=2048),
    "memory": Case(1, model="qwen2-wide", prompts=1, tokens=2048),  # TRL's leanest, and not its fastest
}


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


def run_apart(workload: Workload, microbatch: int | None) -> tuple[list[dict[str, Any]], int]:
    """TRL's side if there is a `microbatch`. Returns its steps and its peak memory."""
    with tempfile.TemporaryDirectory() as folder:
        job_file = Path(folder, "job.json")
        job_file.write_text(json.dumps({"workload": vars(workload), "microbatch": microbatch}))
        command = [sys.executable, "-m", "benchmarks.step", "--job", str(job_file)]
        with (log := Path(folder, "log")).open("w") as output:
            # We tune glibc's allocator anyway. TRL gets the same, so that it is no part of the ratio.
            process = subprocess.Popen(command, env=os.environ | CACHING_ALLOCATOR, stdout=output, stderr=output)
            peak = peak_memory(process)
        if process.returncode:
            sys.exit(log.read_text()[-8000:])
        return json.loads(job_file.read_text()), peak


def measure(workload: Workload, microbatch: int | None) -> dict[str, float]:
    """Medians over the steps after the first. A step lasts from the end of the one before to its own."""
    steps, peak = run_apart(workload, microbatch)
    clocks = {"seconds": "ended", "cpu": "cpu_so_far", "engine_cpu": "engine_cpu_so_far"}
    timed = [
        step | {name: step[clock] - before[clock] for name, clock in clocks.items()} for before, step in pairwise(steps)
    ]
    timed = [step | {"train": step["seconds"] - step["generate"] - step["sync"]} for step in timed]
    medians = {name: statistics.median(step[name] for step in timed) for name in timed[0]} | {"peak": peak / 2**30}
    each = ", ".join(f"{step['seconds']:.2f}" for step in timed)
    side = f"TRL, micro-batch {microbatch}" if microbatch else "padded rows" if workload.padded else "lightning-rollout"
    print(f"  {side:22}{medians['seconds']:7.2f} s ({each})")
    print(
        "    sync {sync:.2f} s, generate {generate:.2f} s, the rest {train:.2f} s; peak memory {peak:.1f} GiB\n"
        "    CPU time {cpu:.2f} s in the trainer's process, and {engine_cpu:.2f} s in others\n"
        "    {forward:.0f} tokens forward, {backward:.0f} backward; {length:.0f} tokens and {calls:.1f} tool calls an "
        "episode; logprob gap {gap:.3f}".format(**medians)
        + (f", and {medians['gap_after_change']:.3f} after a large change" if "gap_after_change" in medians else ""),
        flush=True,
    )
    return medians


def compare(workload: Workload, trl_microbatches: list[int], with_padded: bool) -> None:
    ours = measure(workload, None)
    if with_padded:
        padded = measure(replace(workload, padded=True), None)
        print(f"  Training on trees is {padded['train'] / ours['train']:.2f} times as fast as on padded rows.")
    best = min((measure(workload, size) for size in trl_microbatches), key=lambda side: side["seconds"])
    floor = ours["operations"] / (rate := matrix_rate())
    print(
        f"  {best['seconds'] / ours['seconds']:.2f} times as fast as TRL, in {ours['peak'] / best['peak']:.2f} of its "
        f"memory.\n  Training takes {ours['train'] / floor:.1f} times the floor: {floor:.2f} s at {rate:.2g} FLOP/s."
        f"\n  Sleep, wake and sync take {ours['sync'] / ours['seconds']:.1%} of our step.",
        flush=True,
    )


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="openai/gsm8k", help="GSM8K's training split: a hub name or a file")
    parser.add_argument("--model", default=MODEL, help=f"a hub name, a folder, or random weights: {', '.join(NAMES)}")
    parser.add_argument("--tokenizer", default=MODEL, help="for random weights")
    parser.add_argument("--engine", choices=["vllm", "transformers"], help="in place of each workload's own")
    parser.add_argument("--engine-args", type=json.loads, default={}, help="JSON, for vLLM on both sides")
    parser.add_argument("--compile-layers", action="store_true", help="on our side only")
    parser.add_argument("--padded", action="store_true", help="also runs our side on padded rows")
    parser.add_argument("--prompts", type=int, default=32 if on_gpu else 4, help="a step, with 8 samples each")
    parser.add_argument("--tokens", type=int, default=512 if on_gpu else 128, help="the longest completion")
    parser.add_argument("--workloads", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    parser.add_argument("--trl-microbatch", type=int, nargs="+", choices=[2**power for power in range(9)])
    parser.add_argument("--job", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        return run_side(options.job)
    problems = list(load_table(options.data, "benchmark", "question", "answer", "main", "train").rows.values())
    texts = [problem[part] for problem in problems for part in ("question", "answer")]
    hardware = torch.cuda.get_device_name() if on_gpu else f"{len(os.sched_getaffinity(0))} CPU cores"
    print(f"{options.model} on {hardware}; TRL {version('trl')}, torch {version('torch')}")
    with tempfile.TemporaryDirectory() as folder:
        for name in options.workloads:
            print(name, flush=True)
            case, steps, place = CASES[name], options.steps + 1, Path(folder, name)
            model, prompts = case.model or options.model, case.prompts or options.prompts
            model = save_random(model, options.tokenizer, texts, str(place)) if model in NAMES else model
            if case.tools:
                model = save_tool_user(model, [problem["question"] for problem in problems], place)
            rows, engine = build_prompts(problems, case.shots, steps * prompts), options.engine or case.engine
            sizes, settings = (
                (steps, prompts, case.tokens or options.tokens),
                (options.engine_args, options.compile_layers),
            )
            workload = Workload(model, rows, *sizes, engine, *settings, case.lora, case.tools, budget=case.budget)
            compare(workload, options.trl_microbatch or ([16, 32] if on_gpu else [case.trl_microbatch]), options.padded)


if __name__ == "__main__":
    main()
