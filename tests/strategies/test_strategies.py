"""DDP, FSDP2, FSDP and ZeRO on two ranks, against one process."""

import os
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_rollout import TransformersEngine
from tests import tiny
from tests.support import strategies
from tests.support.ranks import ENVIRONMENT, SCRIPT, reports, torchrun
from tests.support.servers import free_port
from tests.support.strategies import error_against_one_process, load, run_cases, started

NAMES = ["ddp", "fsdp2", "fsdp", "zero1", "zero2", "zero3", "zero2_offload", "zero3_offload"]
SHARDED = ["fsdp2", "fsdp", "zero3"]
OF_LLAMA = ["lora", "lora_plain", "dora", "qlora", "bf16", "8bit", "ppo", "dapo", "supervised"]
RLHF = ["ddp", *SHARDED, "zero2"]
RESUMED = [*(f"{name}+resumed" for name in NAMES), *(f"{name}+ppo_resumed" for name in RLHF)]
RESUMED += ["fsdp2+lora_resumed", "zero3+lora_resumed"]
CASES = [
    *NAMES,
    *(f"{name}+{variant}" for variant in ("lora", "offload", "moe") for name in ("ddp", *SHARDED, "zero2")),
    *(f"{name}+ppo" for name in RLHF),
    "fsdp2+dapo",
    *(f"{name}+{variant}" for variant in ("dora", "lora_moe") for name in ("fsdp2", "zero3")),
    "ddp+qlora",
    *(f"{name}+{variant}" for variant in ("supervised", "hybrid") for name in ("ddp", *SHARDED)),
    *(f"{name}-chunks+hybrid" for name in ("ddp", *SHARDED)),
    *(f"{name}-chunks+ppo" for name in ("fsdp2", "zero3")),
    *(f"fsdp2-shared+{variant}" for variant in ("ppo", "hybrid", "moe", "supervised")),
    "ddp-shared+lora",
    "zero3+lora_plain",
    "zero3-chunks+lora_plain",
    "zero3-shared",
    "fsdp-chunks",
]
IN_BF16 = [f"{name}+bf16" for name in (*SHARDED, "zero1", "zero2")]
IN_BF16 += ["ddp+8bit", "fsdp2+8bit"]
# A resume gives every replica the first one's state, so equal ends also show that the replicas were equal.
TWICE = ["ddp+8bit_twice", "fsdp2+8bit_twice"]
RESUMED += [f"{case}_resumed" for case in TWICE]


def like_srun(folder, *arguments):
    """Two tasks with the variables that `srun` sets."""
    port = free_port()
    job = {"NTASKS": 2, "NTASKS_PER_NODE": 2, "JOB_ID": 7, "JOB_NAME": "test", "NODEID": 0, "NODELIST": "127.0.0.1"}
    tasks = []
    for rank in range(2):
        variables = {f"SLURM_{name}": str(value) for name, value in (job | {"PROCID": rank, "LOCALID": rank}).items()}
        environment = ENVIRONMENT | variables | {"MASTER_PORT": str(port), "OMP_NUM_THREADS": "1"}
        tasks.append(subprocess.Popen([sys.executable, *SCRIPT, *arguments], env=environment, cwd=folder))
    try:
        return [task.wait(300) for task in tasks]
    finally:
        for task in tasks:
            task.kill()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With the models, and what one process makes of them."""
    folder = tmp_path_factory.mktemp("strategies")
    with chdir(folder):
        for source, kind, cases in (
            ("llama", "llama", ["one", *(f"one+{variant}" for variant in OF_LLAMA)]),
            ("moe", "qwen3_moe", ["one+moe", "one+lora_moe"]),
            ("hybrid", "qwen3_5", ["one+hybrid"]),
        ):
            strategies.save_model(source, kind)
            with started(TransformersEngine(), source, record_routing=source == "moe") as engine:
                run_cases(engine, source, cases, 1)
    return folder


@pytest.fixture(scope="module")
def trained(folder):
    assert torchrun(folder, "train_then_die_while_saving", *CASES, *IN_BF16, *TWICE) != 0
    return folder


@pytest.fixture(scope="module")
def resumed(trained):
    assert like_srun(trained, "resume_then_fail", *RESUMED) == [0, 0]
    return trained


@pytest.mark.parametrize("case", CASES)
def test_the_updates_are_those_of_one_process_and_the_engines_follow(trained, case):
    assert error_against_one_process(trained, case) < 1e-4
    assert max(gaps[case] for gaps in reports(trained, "gaps")) < 1e-4


@pytest.mark.parametrize("case", IN_BF16)
def test_an_update_in_bf16_is_that_of_one_process(trained, case):
    assert error_against_one_process(trained, case) < 0.1
    assert max(gaps[case] for gaps in reports(trained, "gaps")) < 0.05


@pytest.mark.parametrize("name", SHARDED)
def test_a_rank_loads_only_its_share(trained, name):
    assert all(0.5 <= rank[name]["share"] < 0.51 for rank in reports(trained, "loading"))


@pytest.mark.parametrize("name", SHARDED)
def test_the_reference_is_the_base_without_the_adapter(trained, name):
    assert all(rank[name]["reference"] < 1e-4 and rank[name]["policy"] > 0.1 for rank in reports(trained, "loading"))


@pytest.mark.parametrize("name", SHARDED)
def test_an_export_loads_merged_and_as_an_adapter(trained, name):
    exported, ids = trained / f"{name}+lora" / "model", torch.tensor([[3, 9, 20, 7]])
    merged, found = AutoModelForCausalLM.from_pretrained(exported, output_loading_info=True)
    assert not any(found.values())
    adapted = PeftModel.from_pretrained(load(trained / "llama"), exported / "adapter")
    torch.testing.assert_close(merged(ids).logits, adapted(ids).logits, atol=1e-4, rtol=0)
    assert AutoTokenizer.from_pretrained(exported).chat_template == tiny.TEMPLATE


@pytest.mark.parametrize("case", RESUMED)
def test_a_killed_run_resumes_to_the_same_bits(resumed, case):
    """For FSDP2, the kill came while this very checkpoint was being overwritten."""
    assert (resumed / "fsdp2" / ".step=1.ckpt.saving").exists()
    ends = [strategies.flat_weights(resumed / run / "model") for run in (case, case[: -len("+resumed")])]
    assert torch.equal(*ends)


@pytest.mark.parametrize(
    ("fault", "kind", "cause"),
    [
        ("bad_reward", "RewardError", "only_on_rank_1"),
        ("wrong_weights", "LogprobGapError", "does not hold the trainer's weights"),
        ("bad_gradient_zero2", "GradientError", "after 1 steps is not finite"),
        ("bad_gradient_zero3", "GradientError", "after 1 steps is not finite"),
        ("killed_mid_sync", "EngineError", "status -9"),
    ],
)
def test_a_fault_on_one_rank_ends_both_with_its_cause(resumed, fault, kind, cause):
    for failures in reports(resumed, "failures"):
        assert failures[fault].startswith(kind)
        assert cause in failures[fault]


@pytest.mark.parametrize("fault", ["killed", "ddp", "fsdp2", "fsdp"])
def test_both_ranks_go_on_after_one_lost_its_engine_or_had_a_bad_gradient(resumed, fault):
    assert [rank[fault] for rank in reports(resumed, "recovered")] == [True, True]


def test_one_vllm_engine_spans_both_ranks_and_is_restarted_when_a_worker_dies(folder, tmp_path):
    cases = ["ddp", "fsdp2", "zero1", "zero2", "zero3", "fsdp2+lora", "zero3+lora"]
    (tmp_path / "llama").symlink_to(folder / "llama")
    assert torchrun(tmp_path, "tensor_parallel", *cases) == 0
    first, second = reports(tmp_path, "parallel")
    assert list(first["gaps"]) == cases
    assert first["shared"] and not first["left"]
    assert max(first["gaps"].values()) < 1e-3
    for ours, theirs in zip(first["rows"], second["rows"], strict=True):
        assert ours and theirs and len({*ours, *theirs}) == 4


def test_deepspeed_resumes_without_a_shared_disk_and_skips_overflows_of_its_loss_scale():
    strategies.save_model("llama")
    Path("disk").mkdir()
    meeting, machines = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}, []
    for rank in "01":
        mount = f'mkdir disk{rank} && mount --bind disk{rank} disk && exec "$@"'
        command = ["unshare", "-rm", "sh", "-c", mount, "sh", sys.executable, *SCRIPT, "without_a_shared_disk"]
        own = {"RANK": rank, "NODE_RANK": rank, "LOCAL_RANK": "0", "OMP_NUM_THREADS": "1"}
        machines.append(subprocess.Popen(command, env=ENVIRONMENT | meeting | own))
    try:
        assert [machine.wait(280) for machine in machines] == [0, 0]
    finally:
        for machine in machines:
            machine.kill()
    assert os.listdir("disk0") == os.listdir("disk1") == ["run.ckpt"]
    for found in reports(Path(), "apart"):
        assert (found["steps"], found["rate"], set(found["skipped"])) == ([2], 1e-4, {0, 1})


@pytest.mark.parametrize("staleness", "01")
def test_the_first_ranks_sampler_observes_every_ranks_groups_also_across_a_resume(resumed, staleness):
    first, second = (report[staleness] for report in reports(resumed, "sampled"))
    assert first["trained"] and second["trained"] and second["observed"] is None
    assert sorted(first["observed"]) == sorted(first["trained"] + second["trained"]) and len(first["observed"]) == 16
