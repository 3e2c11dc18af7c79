"""Runs the GPU checks on the stub GPU, two processes at a time: `python -m tests.gpu_sim [--fit] [check ...]`."""

import argparse
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from huggingface_hub import snapshot_download

from tests.stub_gpu.machine import Machine

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
GRADIENTS = [f"gradients-{kind}" for kind in ("llama", "qwen3_moe", "gemma2", "gpt2", "gpt_oss", "compiled")]
GRADIENTS += [f"gradients-{kind}" for kind in ("lfm2", "qwen3_5_text", "bamba")]
GRADIENTS += ["images-qwen3_vl", "images-gemma4"]
# Each is one process. The longest come first, so that both cores are busy until the end.
JOBS = [
    (Machine("count", gib=24), ["fits-gsm8k"]),
    (Machine(cards=2), ["fsdp"]),
    (Machine(), ["sleep-vllm", "learning-vllm"]),
    (Machine(cards=2), ["tensor-parallel"]),
    (Machine(cards=2), ["zero"]),
    (Machine(), ["example", "adapter", "qlora", "routing"]),
    (Machine(), ["transfer", *GRADIENTS, "chunks", "many-models", "hub-kernels"]),
    (Machine(), ["sleep-transformers", "learning-transformers", "accumulation", "offload"]),
    (Machine(cards=2), ["adamw-8bit", "adamw-8bit-ranks"]),
    (Machine("count"), ["launches", "syncs", "choices"]),
]
RECIPES = "dapo_math gsm8k_lora 7b 7b-8bit gsm8k calculator colours endpoint last_word ppo_sentiment recall".split()
FIT_JOBS = [
    *((Machine("count"), [f"fits-{name}"]) for name in RECIPES),
    *((Machine("count", gib=24), [f"fits-{name}"]) for name in ("gsm8k", "calculator", "8b-qlora")),
    (Machine("count"), ["fits-32b-lora"]),
    (Machine("count", gib=24), ["fits-32k"]),
    *((Machine("count"), [name]) for name in ("fits-128k", "fits-longest")),
    (Machine("count"), ["plan", "answers"]),
]
LONGEST_JOB = 1200  # seconds


def run(machine, checks):
    """Returns how many held. A check that was skipped did not."""
    with machine.environment() as environment:
        command = ["timeout", "--kill-after=10", str(LONGEST_JOB), sys.executable, "-m", "tests.gpu_check", *checks]
        ended = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    held = [line for line in ended.stdout.splitlines() if line.startswith("ok ")]
    shown = "\n".join(held) if len(held) == len(checks) else f"{ended.stdout}\nStatus {ended.returncode}"
    print(f"{machine}\n{shown}", flush=True)
    return len(held)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fit", action="store_true", help="every recipe at its real size, in place of the checks")
    parser.add_argument("checks", nargs="*")
    options = parser.parse_args()
    jobs = FIT_JOBS if options.fit else JOBS
    if unknown := set(options.checks).difference(*(checks for _, checks in jobs)):
        parser.error(f"there is no check {sorted(unknown)}")
    if options.checks:
        jobs = [(machine, own) for machine, checks in jobs if (own := [one for one in checks if one in options.checks])]
    if any("fits-colours" in checks for _, checks in jobs):  # the stub itself is offline
        snapshot_download(VISION_MODEL, allow_patterns=["*.json", "*.txt", "*.jinja"])
    with ThreadPoolExecutor(2) as cores:
        held = sum(cores.map(lambda job: run(*job), jobs))
    failed = sum(len(checks) for _, checks in jobs) - held
    print(f"stub: {held} passed, {failed} failed")
    sys.exit(failed > 0)


if __name__ == "__main__":
    main()
