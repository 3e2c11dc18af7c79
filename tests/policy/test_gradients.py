"""Token trees give the gradient of a plain padded implementation."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from lightning_rollout import PolicyGradient, token_logprobs
from lightning_rollout.data.packing import filler, pack
from lightning_rollout.errors import InputError
from lightning_rollout.policy import head, prepare
from lightning_rollout.policy.logprobs import uses_trees
from lightning_rollout.records import Sampling
from tests import tiny
from tests.tiny import CPU


def reference_and_policy(kind="llama", **changes):
    reference, policy = (tiny.make_model(kind, **changes) for _ in range(2))
    reference.eval().set_attn_implementation("eager")
    prepare.train_without_noise(policy)
    prepare.check_head(policy, CPU)
    return reference, policy


@pytest.mark.parametrize("kind", tiny.ARCHITECTURES)
def test_trees_give_the_padded_gradient(kind, monkeypatch):
    monkeypatch.setitem(head.SLAB_BYTES, "cpu", 400 * tiny.VOCABULARY)
    monkeypatch.setitem(head.BLOCK_LOGITS, "cpu", 30 * tiny.VOCABULARY)
    reference, policy = reference_and_policy(kind, attention_dropout=0.5)
    assert prepare.enable_trees(policy, CPU) is None
    samples = tiny.make_samples()
    expected = tiny.padded_gradient(reference, samples, temperature=0.7)
    for max_tokens in (1, 300, 4096):
        assert tiny.relative_error(tiny.packed_gradient(policy, samples, max_tokens, 0.7), expected) < 1e-4


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("bloom", {}),
        ("jamba", {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "use_mamba_kernels": False}),
    ],
)
def test_models_that_cannot_take_trees_get_padded_rows(kind, changes):
    reference, policy = reference_and_policy(kind, **changes)
    assert prepare.enable_trees(policy, CPU)
    assert not uses_trees(policy)
    samples = tiny.make_samples(longest=20)
    assert tiny.relative_error(tiny.packed_gradient(policy, samples), tiny.padded_gradient(reference, samples)) < 1e-4


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_recomputes_the_same_trees(reentrant):
    reference, policy = reference_and_policy()
    policy.gradient_checkpointing_enable({"use_reentrant": reentrant})
    prepare.enable_trees(policy, CPU)
    calls, samples = [], tiny.make_samples()
    policy.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    assert tiny.relative_error(tiny.packed_gradient(policy, samples), tiny.padded_gradient(reference, samples)) < 1e-4
    assert len(calls) == 2


@pytest.mark.parametrize("wrapper", ["lora", "compiled"])
def test_wrapped_models_give_the_padded_gradient(wrapper):
    reference, policy = reference_and_policy()
    if wrapper == "compiled":
        policy = torch.compile(policy, backend="eager")
    else:
        reference, policy = (get_peft_model(one, LoraConfig(init_lora_weights=False)) for one in (reference, policy))
        policy.load_state_dict(reference.state_dict())
    assert prepare.enable_trees(policy, CPU) is None
    samples = tiny.make_samples(longest=20)
    assert tiny.relative_error(tiny.packed_gradient(policy, samples), tiny.padded_gradient(reference, samples)) < 1e-4


def test_a_model_with_trees_still_generates_as_before():
    reference, policy = reference_and_policy("mistral")
    prepare.enable_trees(policy, CPU)
    ids = torch.randint(2, tiny.VOCABULARY, (2, 12))
    arguments = {"attention_mask": torch.tensor([[0] * 4 + [1] * 8, [1] * 12]), "max_new_tokens": 8, "pad_token_id": 1}
    assert torch.equal(policy.generate(ids, **arguments), reference.generate(ids, **arguments))


@pytest.mark.parametrize(("kind", "part"), [("llama", "positions"), ("gpt2", "embeddings")])
def test_in_bf16_a_model_that_ignores_the_given_positions_gets_padded_rows(kind, part):
    model = tiny.make_model(kind, initializer_range=0.02).bfloat16().eval()
    model.base_model.register_forward_pre_hook(
        lambda _, arguments, keywords: (arguments, keywords | {"position_ids": None}), with_kwargs=True
    )
    assert prepare.enable_trees(model, CPU) == f"trees would change its {part}"


@pytest.mark.parametrize("kind", tiny.ARCHITECTURES)
def test_in_bf16_the_probes_admit_what_is_right(kind):
    model = tiny.make_model(kind).bfloat16().eval()
    prepare.check_head(model, CPU)
    assert prepare.enable_trees(model, CPU) is None


@pytest.mark.parametrize(("dtype", "factor"), [(torch.float32, 2), (torch.bfloat16, 1.01)])
def test_a_head_that_is_not_understood_is_refused(dtype, factor):
    model = tiny.make_model().to(dtype)
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits * factor)
    with pytest.raises(InputError, match="changes its logits"):
        prepare.check_head(model, CPU)


def test_under_autocast_logprobs_are_fp32_and_a_no_grad_pass_costs_no_gradient():
    _, policy = reference_and_policy()
    prepare.enable_trees(policy, CPU)
    (microbatch,) = pack(tiny.make_samples(), Sampling(1), 1.0, 4096)
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        with torch.no_grad():
            token_logprobs(policy, microbatch)
        assert microbatch.logprobs is None
        logprobs = token_logprobs(policy, microbatch)
    PolicyGradient().loss(logprobs, microbatch).backward()
    assert logprobs.dtype == torch.float32
    assert all(parameter.grad.abs().sum() > 0 for parameter in policy.parameters())


def test_filler_adds_no_gradient():
    _, policy = reference_and_policy()
    prepare.enable_trees(policy, CPU)
    microbatch = filler(Sampling(1))
    PolicyGradient().loss(token_logprobs(policy, microbatch), microbatch).backward()
    assert not tiny.flat_gradient(policy).any()


@pytest.mark.parametrize("sampling", [Sampling(1, 0.7, top_k=5), Sampling(1, 1.3, top_p=0.8), Sampling(1, 1, 0.9, 9)])
@pytest.mark.parametrize("entropy_weight", [0, 0.3])
def test_the_head_scores_the_truncated_distribution(sampling, entropy_weight, monkeypatch):
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    monkeypatch.setitem(head.SLAB_BYTES, "cpu", 12 * 40 * 4)
    monkeypatch.setitem(head.BLOCK_LOGITS, "cpu", 5 * 40)
    torch.manual_seed(0)
    layer, hidden = torch.nn.Linear(8, 40), torch.randn(30, 8, requires_grad=True)
    logits = TopKLogitsWarper(sampling.top_k or 40)(None, layer(hidden) / sampling.temperature)
    distribution = torch.distributions.Categorical(logits=TopPLogitsWarper(sampling.top_p)(None, logits))
    targets, upstream, inputs = distribution.sample(), torch.randn(30), [hidden, *layer.parameters()]
    logprobs, entropy = head.head_logprobs(hidden, layer, targets, head.LogitTransform(), sampling)
    expected = distribution.log_prob(targets)
    torch.testing.assert_close((logprobs, entropy), (expected, distribution.entropy()))
    if entropy_weight:
        logprobs, expected = logprobs + entropy_weight * entropy, expected + entropy_weight * distribution.entropy()
    torch.testing.assert_close(*(torch.autograd.grad(one, inputs, upstream) for one in (logprobs, expected)))
