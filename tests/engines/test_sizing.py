"""What a run chooses for a GPU. tests/gpu/recipes.py runs the choices on the stub."""

from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig

from lightning_rollout import token_logprobs
from lightning_rollout.data.packing import pack
from lightning_rollout.engines.sizing import (
    Room,
    Workload,
    kv_token_bytes,
    memory_share,
    require_room_for_a_sequence,
    sized_arguments,
)
from lightning_rollout.errors import EngineError, InputError
from lightning_rollout.policy import prepare
from lightning_rollout.policy.activations import estimated_bytes, measured_bytes
from lightning_rollout.records import Sampling
from tests import tiny
from tests.runs import fit

GIB = 1 << 30
GSM8K = Workload(sequences=512, max_model_len=750, weight_bytes=GIB, token_bytes=12288, vocabulary=151936)
LONG = Workload(2, 32768, weight_bytes=15 * GIB, token_bytes=147456, vocabulary=151936, keeps_every_token=True)


def test_the_memory_share_leaves_room_for_optimizer_state():
    fresh = memory_share(free=70 * GIB, total=80 * GIB, reserved=20 * GIB)
    assert fresh == memory_share(free=50 * GIB, total=80 * GIB, reserved=0) == 45 / 80
    with pytest.raises(EngineError, match="no room"):
        memory_share(free=20 * GIB, total=80 * GIB, reserved=20 * GIB)


def test_the_cache_holds_the_rollout_and_no_more():
    arguments = sized_arguments(GSM8K, 65 * GIB, {})
    assert arguments["kv_cache_memory_bytes"] == pytest.approx(512 * 750 * 12288, rel=0.01)
    assert arguments["max_num_seqs"] == arguments["max_cudagraph_capture_size"] == 512


def test_where_the_rollout_does_not_fit_vllm_fills_its_share_with_fewer_sequences():
    arguments = sized_arguments(GSM8K, 4 * GIB, {})
    assert "kv_cache_memory_bytes" not in arguments and 256 < arguments["max_num_seqs"] < 512


@pytest.mark.parametrize(
    ("given", "left_out"),
    [
        ({"gpu_memory_utilization": 0.3}, "kv_cache_memory_bytes"),
        ({"num_gpu_blocks_override": 99}, "kv_cache_memory_bytes"),
        ({"enforce_eager": True}, "max_cudagraph_capture_size"),
        ({"compilation_config": {"cudagraph_capture_sizes": [8]}}, "max_cudagraph_capture_size"),
    ],
)
def test_nothing_is_chosen_against_an_explicit_setting(given, left_out):
    assert sized_arguments(GSM8K, 65 * GIB, {}).keys() - sized_arguments(GSM8K, 65 * GIB, given).keys() == {left_out}


def test_the_other_sizes_follow_an_explicit_limit():
    arguments = sized_arguments(GSM8K, 65 * GIB, {"max_num_seqs": 2000})
    assert arguments["max_cudagraph_capture_size"] == 2000 and arguments["kv_cache_memory_bytes"] > 16 * GIB
    assert sized_arguments(GSM8K, 65 * GIB, {"max_num_batched_tokens": 100})["max_num_seqs"] == 100


@pytest.mark.parametrize("kind", ["mamba2", "qwen3_next", "lfm2", "jamba", "falcon_h1", "nemotron_h"])
def test_the_cache_of_a_model_with_recurrent_layers_is_left_to_vllm(kind):
    assert kv_token_bytes(AutoConfig.for_model(kind), torch.bfloat16) is None


def test_keys_and_values_are_split_between_devices_down_to_one_head():
    config = tiny.make_model(num_key_value_heads=2).config
    assert [kv_token_bytes(config, torch.bfloat16, devices) for devices in (1, 2, 4)] == [512, 256, 256]


@pytest.mark.parametrize(
    ("data", "rollout", "trainer", "expected"),
    [
        ({}, {}, {}, 16),
        ({}, {}, {"accumulate_grad_batches": 3}, 48),
        ({}, {"max_staleness": 1, "prompts_ahead": 3}, {}, 28),
        ({"val": tiny.make_rows(40)}, {}, {}, 40),
        ({"val": tiny.make_rows(400)}, {}, {}, 256),
    ],
)
def test_the_sequences_follow_the_rollout(transformers_engine, data, rollout, trainer, expected):
    run = fit(transformers_engine, None, data, rollout, max_steps=0, num_sanity_val_steps=0, **trainer)
    assert run.rollout.run.generation.sequences == expected


@pytest.mark.parametrize("width", [2, 4])
@pytest.mark.parametrize("lora", [False, True])
def test_activations_are_near_what_a_pass_keeps(width, lora):
    shape = {"hidden_size": 256, "intermediate_size": 1024, "head_dim": 64, "num_attention_heads": 4}
    model, kept = tiny.make_model(**shape, num_hidden_layers=8), {}
    model = get_peft_model(model, LoraConfig(target_modules="all-linear")) if lora else model
    prepare.enable_trees(model, tiny.CPU)
    (microbatch,) = pack(tiny.make_samples(longest=30, prompts=8), Sampling(1), 1.0, 4096)

    def keep(tensor):
        if len(microbatch.input_ids) in tensor.shape:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autocast("cpu", enabled=width == 2):
        measured = measured_bytes(model, tiny.CPU).at_once(1, checkpointing=False)
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda one: one):
            token_logprobs(model, microbatch)
    actual = sum(kept.values()) / len(microbatch.input_ids)
    assert actual < measured < 1.5 * actual
    assert lora or estimated_bytes(model, width).at_once(1, checkpointing=False) == pytest.approx(measured, rel=0.3)


def test_on_a_nearly_full_card_the_cache_still_holds_a_sequence():
    arguments = sized_arguments(LONG, 19 * GIB, {})
    assert 4.5 * GIB < arguments["kv_cache_memory_bytes"] < 4.6 * GIB and arguments["max_num_batched_tokens"] == 1024
    assert "max_num_batched_tokens" not in sized_arguments(LONG, 22 * GIB, {})
    assert "kv_cache_memory_bytes" not in sized_arguments(LONG, 19 * GIB, {"kv_cache_dtype": "fp8"})


def test_a_sequence_that_is_sure_not_to_fit_the_cache_is_refused():
    require_room_for_a_sequence(Room(21 * GIB, GIB, LONG), {})
    require_room_for_a_sequence(Room(20 * GIB, GIB, LONG), {"kv_cache_dtype": "fp8"})
    require_room_for_a_sequence(Room(20 * GIB, GIB, replace(LONG, keeps_every_token=False)), {})
    with pytest.raises(InputError, match=r"4\.54 GiB for a sequence of 32768 tokens, and each GPU has 19\.00 GiB"):
        require_room_for_a_sequence(Room(20 * GIB, GIB, LONG), {})
