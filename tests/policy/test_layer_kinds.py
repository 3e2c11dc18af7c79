"""Token trees for attention sinks, short convolutions and recurrent layers."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model

from lightning_rollout import PolicyGradient, TransformersEngine, make_algorithm, token_logprobs
from lightning_rollout.data.packing import pack
from lightning_rollout.policy import prepare
from lightning_rollout.policy.layers import enable_checkpointing
from lightning_rollout.policy.logprobs import uses_trees
from lightning_rollout.records import Sampling
from tests import tiny
from tests.runs import fit, make_module
from tests.tiny import CPU

KINDS = [*tiny.WITH_SINKS]
ONE_OF_EACH = ["gpt_oss"]


def reference_and_policy(kind, lora=False, checkpointed=False, **changes):
    reference = tiny.make_model(kind, **changes)
    reference.set_attn_implementation("eager")
    if lora:
        targets = r".*\.(q_proj|v_proj|in_proj\w*)"
        reference = get_peft_model(reference, LoraConfig(target_modules=targets, init_lora_weights=False))
    policy = copy.deepcopy(reference)
    prepare.train_without_noise(policy)
    if checkpointed:
        enable_checkpointing(policy)
    return reference.eval(), policy


def gradient_with_all_passes_alive(model, samples, max_tokens):
    """Every forward pass comes before the one backward pass, so a recomputation must find its own trees."""
    weight = 1 / sum(len(sample.turns[0].token_ids) for sample in samples)
    microbatches = pack(samples, Sampling(1), weight, max_tokens)
    assert len({len(microbatch.input_ids) for microbatch in microbatches}) > 1
    model.zero_grad()
    sum(PolicyGradient().loss(token_logprobs(model, one), one) for one in microbatches).backward()
    return tiny.flat_gradient(model)


@pytest.mark.parametrize(("lora", "checkpointed"), [(False, False), (False, True), (True, False), (True, True)])
@pytest.mark.parametrize("kind", KINDS)
def test_trees_give_the_gradient_of_separate_rows(kind, lora, checkpointed):
    reference, policy = reference_and_policy(kind, lora, checkpointed)
    assert prepare.enable_trees(policy, CPU) is None
    assert uses_trees(policy)
    samples = tiny.make_samples(seed=2 * lora + checkpointed, prompts=2)
    expected = tiny.padded_gradient(reference, samples)
    assert tiny.relative_error(gradient_with_all_passes_alive(policy, samples, 220), expected) < 1e-4
    # The few numbers of a sink or a decay would not show in the whole gradient.
    for (name, ours), theirs in zip(policy.named_parameters(), reference.parameters(), strict=True):
        if ours.requires_grad:
            assert (ours.grad - theirs.grad).norm() <= 1e-3 * theirs.grad.norm() + 1e-7, name


@pytest.mark.parametrize("kind", KINDS)
def test_in_bf16_the_probe_admits_them(kind):
    assert prepare.enable_trees(tiny.make_model(kind).bfloat16().eval(), CPU) is None


@pytest.mark.parametrize("kind", ONE_OF_EACH)
@torch.no_grad()
def test_other_calls_of_the_model_are_as_before(kind):
    model = tiny.make_model(kind).eval()
    ids = torch.randint(2, tiny.VOCABULARY, (2, 12))
    mask = torch.tensor([[0] * 4 + [1] * 8, [1] * 12])

    def results():
        generated = model.generate(ids, attention_mask=mask, max_new_tokens=6, pad_token_id=1)
        return generated, model(ids).logits, model(ids, attention_mask=mask, use_cache=False).logits[:, 4:]

    before = results()
    assert prepare.enable_trees(model, CPU) is None
    torch.testing.assert_close(results(), before, atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", ONE_OF_EACH)
def test_a_fit_with_a_reference_and_a_critic_agrees_with_its_engine(kind):
    module = make_module(
        tiny.make_model(kind), algorithm=make_algorithm("ppo", beta=0.1, num_iterations=1, num_minibatches=1)
    )
    run = fit(TransformersEngine(), module)
    assert uses_trees(module.model) and uses_trees(module.critic)
    assert max(metrics["sampling/sampling_logp_difference/mean"] for metrics in run.metrics) < 1e-4
    first, second = (batch.microbatches[0] for _, batch in run.batches)
    torch.testing.assert_close(first.ref_logprobs, first.sampling_logprobs, atol=1e-4, rtol=0)
    assert (second.ref_logprobs - second.sampling_logprobs).abs().max() > 1e-2
