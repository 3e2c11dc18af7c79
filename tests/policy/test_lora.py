from contextlib import closing

import pytest
import torch
from peft import LoraConfig, get_peft_model

from lightning_rollout import PolicyModule, VLLMEngine, reference_logprobs, token_logprobs
from lightning_rollout.data.packing import pack
from lightning_rollout.errors import InputError
from lightning_rollout.records import Sampling
from lightning_rollout.weights.export import Export
from lightning_rollout.weights.staging import WeightSender
from tests import tiny
from tests.runs import fit, make_module
from tests.support.strategies import GAP
from tests.tiny import CPU

PROMPTS = [list(range(2, 45)), [5, 6, 7]]


def uneven_adapter():
    """Ranks and scales differ between layers, even between those that vLLM fuses."""
    patterns = {"rank_pattern": {"k_proj": 2, "up_proj": 12}, "alpha_pattern": {"v_proj": 3}}
    return LoraConfig(r=4, lora_alpha=5, target_modules="all-linear", use_rslora=True, **patterns)


def running(model):
    engine = VLLMEngine(enable_lora=True, kv_cache_memory_bytes=1 << 26)
    engine.start(model.to(tiny.DEVICE), 128, torch.bfloat16)
    return closing(engine)


@pytest.fixture(scope="module")
def serving():
    with running(get_peft_model(tiny.make_model(), uneven_adapter())) as engine:
        yield engine


@pytest.fixture
def sent(monkeypatch):
    """For each transfer, whether it held only an adapter."""

    def noting(sender, shards, group):
        shards = list(shards)
        transfers.append(all(".lora_" in shard.name for shard in shards))
        send(sender, shards, group)

    transfers, send = [], WeightSender.send
    monkeypatch.setattr(WeightSender, "send", noting)
    return transfers


def gap_after_a_change(engine, model):
    tiny.perturb(model, 0.05)
    engine.sleep()
    tiny.wake(engine, model)
    return tiny.logprob_gap(model, tiny.generate(engine, PROMPTS, Sampling(24)))


@pytest.mark.parametrize(("level", "expected"), [(None, [False, True, True, True]), (2, [False, True] * 3)])
def test_the_base_is_sent_again_only_after_a_sleep_that_dropped_it(serving, sent, monkeypatch, level, expected):
    monkeypatch.setattr(serving, "sleep_level", level)
    model = get_peft_model(tiny.make_model(seed=level or 1), uneven_adapter())
    assert max(gap_after_a_change(serving, model.to(tiny.DEVICE)) for _ in range(3)) < 0.06
    assert sent == expected


def test_a_base_that_also_trains_is_merged_and_the_old_adapter_is_gone(serving, sent):
    model = get_peft_model(tiny.make_model(), uneven_adapter()).to(tiny.DEVICE)
    gap_after_a_change(serving, model)
    model.get_base_model().model.norm.requires_grad_(True)
    assert gap_after_a_change(serving, model) < 0.06
    assert sent == [False, True, False]


def test_training_sends_only_the_adapter_after_the_first_step(serving, sent):
    module = make_module(learning_rate=0.03, peft_config=uneven_adapter())
    run = fit(serving, module, max_steps=3, accelerator=tiny.DEVICE)
    assert sent == [False, True, True, True]
    assert run.metrics[-1][GAP] < 0.06
    assert tiny.logprob_gap(tiny.make_model(), [episode.turns[0] for episode in run.episodes[-16:]]) > 0.25


def test_an_adapter_that_vllm_cannot_serve_is_merged(sent):
    model = get_peft_model(tiny.make_model("gpt2"), LoraConfig(fan_in_fan_out=True)).eval()
    with running(model) as engine:
        assert max(gap_after_a_change(engine, model) for _ in range(2)) < 0.06
    assert sent == [False, False]


def test_the_reference_is_the_base_and_leaves_the_next_pass_its_gradients():
    model = get_peft_model(tiny.make_model(), LoraConfig(init_lora_weights=False))
    (microbatch,) = pack(tiny.make_samples(longest=9), Sampling(1), 1.0, 4096)
    torch.testing.assert_close(reference_logprobs(model, microbatch), token_logprobs(tiny.make_model(), microbatch))
    with torch.autocast("cpu", torch.bfloat16):
        reference = reference_logprobs(model, microbatch)
        logprobs = token_logprobs(model, microbatch)
    logprobs.sum().backward()
    assert (logprobs - reference).abs().mean() > 0.1
    assert all(parameter.grad.any() for parameter in model.parameters() if parameter.requires_grad)
    with pytest.raises(InputError, match="peft_config"):
        reference_logprobs(tiny.make_model(), microbatch)


def test_a_frozen_base_is_kept_in_bf16_when_it_runs_in_bf16(transformers_engine, model_folder):
    module = PolicyModule(model_folder, 0.01, peft_config=uneven_adapter())
    assert fit(transformers_engine, module, precision="bf16-mixed").metrics[-1][GAP] < 0.06
    dtypes = {(parameter.requires_grad, parameter.dtype) for parameter in module.parameters()}
    assert dtypes == {(False, torch.bfloat16), (True, torch.float32)}
    assert module.model(torch.tensor(PROMPTS[1:])).logits.isfinite().all()  # outside autocast too


def test_a_merge_in_bf16_is_the_merge_in_fp32_rounded():
    model = get_peft_model(tiny.make_model().bfloat16(), uneven_adapter())
    tiny.perturb(model)
    for narrow, wide in zip(
        *(Export(model, CPU).weights(dtype) for dtype in (torch.bfloat16, torch.float32)), strict=True
    ):
        assert tiny.relative_error(narrow.values.float(), wide.values.float()) < 2**-7


def test_several_active_adapters_are_not_offered_as_one():
    model = get_peft_model(tiny.make_model(), LoraConfig(init_lora_weights=False))
    model.add_adapter("second", LoraConfig(init_lora_weights=False))
    model.base_model.set_adapter(["default", "second"])
    assert Export(model, CPU).adapter is None
