"""The checks that need a GPU: `python -m tests.gpu_check [name ...]`. They use random models, and no network.

Without a GPU, those that can run on the CPU do, through shared memory.
"""

import logging
import sys
import time
import traceback
import warnings
from functools import partial
from importlib.util import find_spec

import torch
import transformers

from lightning_rollout import TransformersEngine, VLLMEngine
from lightning_rollout.utils.memory import use_expandable_segments
from tests import stub_gpu
from tests.gpu import ON_THE_STUB, chunks, engines, example, gradients, optimizers, sharding, training, transport

TORCH_CASES = ["ddp", "fsdp2", "fsdp", "fsdp2+resumed", "fsdp+resumed", "fsdp2+offload", "fsdp+offload"]
TORCH_CASES += ["fsdp2+bf16", "fsdp+bf16", "fsdp2+lora", "fsdp+lora", "fsdp2+ppo"]
TORCH_CASES += ["fsdp2+dora", "fsdp2-shared"]
ZERO_CASES = ["zero1", "zero2", "zero3", "zero2_offload", "zero3_offload", "zero3+resumed", "zero3+offload"]
ZERO_CASES += ["zero2+bf16", "zero3+bf16", "zero3+dora", "zero3-chunks"]
# Each with what it needs.
CHECKS = {
    "transfer": (transport.check_transfer, ()),
    **{
        f"gradients-{kind}": (partial(gradients.check_gradients, kind=kind), ())
        for kind in ("llama", "qwen3_moe", "gemma2", "gpt2")
    },
    # With every expert chosen, since rounding flips the choices of so small a router.
    "gradients-gpt_oss": (partial(gradients.check_gradients, kind="gpt_oss", num_local_experts=2), ()),
    **{
        f"gradients-{kind}": (partial(gradients.check_gradients, kind=kind), ())
        for kind in ("lfm2", "qwen3_5_text", "bamba")
    },
    **{
        f"images-{family}": (partial(gradients.check_gradients_with_images, family=family), ())
        for family in ("qwen3_vl", "gemma4")
    },
    "fla": (gradients.check_fla, ("a GPU", "fla")),
    "gradients-compiled": (partial(gradients.check_gradients, kind="qwen3", compiled=True), ()),
    "chunks": (chunks.check_chunks, ("a GPU",)),
    "many-models": (gradients.check_many_models, ("a GPU",)),
    "hub-kernels": (gradients.check_hub_kernels, ("a GPU", "kernels")),
    "sleep-transformers": (partial(engines.check_sleep_and_sync, make_engine=TransformersEngine), ()),
    "learning-transformers": (partial(training.check_learning, make_engine=TransformersEngine), ()),
    "accumulation": (training.check_accumulation, ("a GPU",)),
    "offload": (training.check_offload, ("a GPU",)),
    "fsdp": (partial(sharding.check_strategies, cases=TORCH_CASES), ()),
    "zero": (partial(sharding.check_strategies, cases=ZERO_CASES), ("deepspeed",)),
    "adamw-8bit": (optimizers.check_small_steps, ("bitsandbytes",)),
    "adamw-8bit-ranks": (partial(sharding.check_strategies, cases=["ddp+8bit", "fsdp2+8bit"]), ("bitsandbytes",)),
    "sleep-vllm": (partial(engines.check_sleep_and_sync, make_engine=VLLMEngine), ("vllm",)),
    "learning-vllm": (partial(training.check_learning, make_engine=VLLMEngine), ("vllm",)),
    "example": (example.check_example, ("vllm",)),
    "adapter": (example.check_adapter, ("vllm",)),
    "qlora": (example.check_qlora, ("vllm", "bitsandbytes", "a GPU")),
    "routing": (example.check_routing, ("vllm", "a GPU")),
    "tensor-parallel": (example.check_tensor_parallel, ("vllm", "two GPUs")),
    "fp8": (engines.check_fp8, ("vllm", "a real GPU")),
}


def counting_checks():
    """For the stub's mode "count". They need all of the `dev` extra."""
    from tests.gpu import large_adapters, long_context, passes, recipes

    return {
        "launches": (passes.check_launches, ()),
        "syncs": (passes.check_syncs, ()),
        "choices": (long_context.check_choices, ()),
        "plan": (long_context.check_plan, ()),
        "answers": (long_context.check_answers, ()),
        **{
            f"fits-{name}": (partial(long_context.check_long_run, **run), ()) for name, run in long_context.RUNS.items()
        },
        **{f"fits-{name}": (partial(recipes.check_recipe, name=name), ()) for name in recipes.OVERRIDES},
        "fits-7b": (partial(recipes.check_recipe, name="gsm8k", one_of_eight=True), ()),
        "fits-7b-8bit": (partial(recipes.check_recipe, name="gsm8k", changes=recipes.FULL_7B), ()),
        "fits-8b-qlora": (partial(large_adapters.check_fit, name="Qwen/Qwen3-8B", kind="qlora"), ()),
        "fits-32b-lora": (partial(large_adapters.check_fit, name="Qwen/Qwen3-32B", kind="lora"), ()),
    }


def main(names):
    run(counting_checks() if stub_gpu.mode() == "count" else CHECKS, names)


def run(checks, names):
    if unknown := set(names) - checks.keys():
        sys.exit(f"There is no check {sorted(unknown)}. There are {list(checks)}.")
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    gpus = torch.cuda.device_count()
    device = torch.device("cuda:0" if gpus else "cpu")
    present = {"a GPU": gpus, "a real GPU": gpus and not ON_THE_STUB, "two GPUs": gpus > 1}
    present |= {package: find_spec(package) for package in ("vllm", "deepspeed", "kernels", "bitsandbytes", "fla")}
    where = "THE STUB GPU" if ON_THE_STUB else torch.cuda.get_device_name() if gpus else "NO GPU: running on the CPU"
    print(f"{where}, torch {torch.__version__}")
    if gpus:
        use_expandable_segments()  # as every run does. It is the setting that most often breaks CUDA IPC and sleep.
    held = []
    for name in names or checks:
        check, needs = checks[name]
        if missing := [need for need in needs if not present[need]]:
            print(f"skip  {name}: needs {' and '.join(missing)}", flush=True)
            continue
        began = time.perf_counter()
        try:
            outcome = f"ok    {name}: {check(device)}"
        except Exception as error:
            traceback.print_exc()
            outcome = f"FAIL  {name}: {error}"
        held.append(outcome.startswith("ok"))
        print(f"{outcome} ({time.perf_counter() - began:.0f} s)", flush=True)
    print(f"{sum(held)} of {len(held)} checks hold" + ("" if gpus else " on the CPU. No CUDA code ran."))
    sys.exit(not all(held))


if __name__ == "__main__":
    main(sys.argv[1:])
