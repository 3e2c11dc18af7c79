"""Token trees for attention sinks, short convolutions and recurrent layers."""

import copy
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import lightning as L
import pytest
import torch
from peft import LoraConfig, get_peft_model

from lightning_rollout import PolicyGradient, TransformersEngine, make_algorithm, token_logprobs
from lightning_rollout.data.packing import pack
from lightning_rollout.patches import transformers as patches
from lightning_rollout.policy import prepare, routing
from lightning_rollout.policy.layers import enable_checkpointing
from lightning_rollout.policy.logprobs import uses_trees
from lightning_rollout.records import Sampling
from lightning_rollout.training.policy import Policy
from tests import families, tiny
from tests.runs import fit, make_module
from tests.tiny import CPU

# Relatives of the families in test_families.py, which get trees by their kinds of layer.
KINDS = [kind for kind in tiny.WITH_SINKS | tiny.HYBRIDS if kind.removesuffix("_text") not in families.FAMILIES]
ONE_OF_EACH = ["gpt_oss", "lfm2", "qwen3_5_text", "nemotron_h"]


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


@pytest.mark.parametrize(("lora", "checkpointed"), [(False, True), (True, False)])
@pytest.mark.parametrize("kind", KINDS)
def test_trees_give_the_gradient_of_separate_rows(kind, lora, checkpointed):
    reference, policy = reference_and_policy(kind, lora, checkpointed)
    assert prepare.enable_trees(policy, CPU) is None
    assert uses_trees(policy)
    samples = tiny.make_samples(seed=2 * lora + checkpointed, prompts=2)
    expected = tiny.padded_gradient(reference, samples)
    assert tiny.relative_error(families.gradient_of_trees(policy, samples, None, max_tokens=220), expected) < 1e-4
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
    # Transformers 5.19 applies Nemotron's least step size to a prompt, and not while it decodes.
    model = tiny.make_model(kind, **{"time_step_min": 1e-9} if kind == "nemotron_h" else {})
    module = make_module(model, algorithm=make_algorithm("ppo", beta=0.1, num_iterations=1, num_minibatches=1))
    run = fit(TransformersEngine(), module)
    assert uses_trees(module.model) and uses_trees(module.critic)
    assert max(metrics["sampling/sampling_logp_difference/mean"] for metrics in run.metrics) < 1e-4
    first, second = (batch.microbatches[0] for _, batch in run.batches)
    torch.testing.assert_close(first.ref_logprobs, first.sampling_logprobs, atol=1e-4, rtol=0)
    assert (second.ref_logprobs - second.sampling_logprobs).abs().max() > 1e-2


def test_the_budget_counts_the_chunk_that_a_scan_rounds_each_answer_up_to():
    module = make_module(tiny.make_model("qwen3_5_text"))
    run = fit(TransformersEngine(), module, {"max_tokens_per_microbatch": 320}, max_steps=1)
    microbatches = run.batches[0][1].microbatches
    assert (
        max(len(one.sample_ids) for one in microbatches) == 4 and sum(len(one.input_ids) for one in microbatches) < 320
    )


def assert_right_gradient(policy, reference):
    samples = tiny.make_samples(prompts=1)
    assert tiny.relative_error(tiny.packed_gradient(policy, samples), tiny.padded_gradient(reference, samples)) < 1e-4


def file_of(model):
    return sys.modules[type(model).__module__]


def assert_padded(model, reason):
    assert reason in prepare.enable_trees(model, CPU)
    assert not uses_trees(model)
    assert not any(patches.has_replaced_forward(layer) for layer in model.get_decoder().layers)


def faint_model(kind, **changes):
    """In bf16 and with small weights, so that a leak hides in the rounding of the output."""
    return tiny.make_model(kind, initializer_range=0.002, **changes).bfloat16().eval()


@pytest.mark.parametrize("kind", ["lfm2", "qwen3_5_text", "nemotron_h"])
def test_in_bf16_a_layer_that_is_not_given_the_trees_gets_padded_rows(kind, monkeypatch):
    def drop(_, arguments, keywords):
        return arguments, {name: value for name, value in keywords.items() if name != "token_forest"}

    model = faint_model(kind)
    model.get_decoder().layers[0].register_forward_pre_hook(drop, with_kwargs=True)
    assert_padded(model, "mixes its tokens")
    monkeypatch.setattr("lightning_rollout.policy.leaks.why_tokens_leak", lambda *_: None)
    assert prepare.enable_trees(model, CPU) is None  # the control: comparing outputs would not have found it


@pytest.mark.parametrize("training", [False, True])
def test_in_bf16_an_unknown_path_in_one_mode_gets_padded_rows(training):
    def shift(module, _, output):
        return output + 1e-6 * output.roll(1, dims=1) if module.training == training else output

    model = faint_model("qwen3_5_text").train(not training)
    model.model.layers[0].linear_attn.register_forward_hook(shift)
    assert_padded(model, "mixes its tokens")
    assert {module.training for module in model.modules()} == {not training}


def test_in_bf16_an_unknown_scan_after_a_known_convolution_gets_padded_rows():
    model = faint_model("jamba", attn_layer_period=2, attn_layer_offset=1, num_experts=1, use_mamba_kernels=False)
    assert_padded(model, "mixes its tokens")


def test_a_hybrid_whose_layers_read_the_token_ids_gets_padded_rows():
    model = faint_model("lfm2")
    model.model.register_forward_pre_hook(
        lambda _, arguments, keywords: (arguments, keywords | {"ngrams": keywords["input_ids"]}), with_kwargs=True
    )
    assert_padded(model, "by another way")


@pytest.mark.parametrize(
    ("kind", "name"), [("qwen3_5_text", patches.GATED_DELTA_RULE), ("nemotron_h", patches.MAMBA2_SCAN)]
)
def test_in_bf16_a_kernel_without_a_gradient_for_its_state_gets_padded_rows(kind, name, monkeypatch):
    def kernel(*args, **kwargs):
        result = scan(*args, **kwargs)
        if isinstance(result, tuple) and result[1] is not None:
            return result[0], result[1].detach()
        return result

    model = faint_model(kind)
    installed = getattr(file_of(model), name)
    scan = getattr(installed, "intercepted", installed)
    monkeypatch.setattr(file_of(model), name, kernel)
    assert_padded(model, "does not carry a state")


def test_the_fused_mamba_kernel_is_passed_over_on_trees_alone(monkeypatch):
    reference, policy = reference_and_policy("nemotron_h")
    calls = []
    monkeypatch.setattr(file_of(policy), patches.FUSED_MAMBA2, lambda *_, **__: calls.append(1))
    assert prepare.enable_trees(policy, CPU) is None
    calls.clear()
    assert_right_gradient(policy, reference)
    assert not calls
    policy(torch.tensor([[5, 6]]), use_cache=False)
    assert calls


def test_the_probe_admits_a_hybrid_during_a_validation():
    model = tiny.make_model("nemotron_h")
    with torch.inference_mode():
        assert prepare.enable_trees(model, CPU) is None


@pytest.mark.parametrize("how", ["copied", "pickled", "compiled"])
def test_a_hybrid_on_trees_stays_right_when_it_is(how):
    reference, policy = reference_and_policy("lfm2")
    assert prepare.enable_trees(policy, CPU) is None
    if how == "compiled":
        policy = torch.compile(policy, backend="eager")
    else:
        policy = copy.deepcopy(policy) if how == "copied" else pickle.loads(pickle.dumps(policy))
    assert uses_trees(policy) == (how != "pickled")
    assert_right_gradient(policy, reference)
    assert prepare.enable_trees(policy, CPU) is None and uses_trees(policy)


@torch.no_grad()
def test_another_thread_gets_plain_layers_during_a_pass_over_trees():
    def call_the_other(*_):
        with ThreadPoolExecutor(1) as thread:
            seen.append(thread.submit(lambda: other(ids).logits).result())

    other, policy = reference_and_policy("lfm2")
    assert prepare.enable_trees(policy, CPU) is None
    ids = torch.tensor([[5, 6, 7]])
    seen = []
    policy.model.layers[0].conv.register_forward_pre_hook(call_the_other)
    token_logprobs(policy, prepare.probe(policy, CPU))
    assert torch.equal(seen[0], other(ids).logits)


@pytest.mark.parametrize("replayed", [False, True])
def test_routing_replay_and_trees_share_a_recomputed_layer(replayed):
    reference, policy = reference_and_policy("qwen3_next", checkpointed=True)
    assert prepare.enable_trees(policy, CPU) is None
    prepare.enable_routing_replay(policy, CPU)
    samples = tiny.make_samples(prompts=1)
    (microbatch,) = pack(samples, Sampling(1), 1 / sum(len(one.turns[0].token_ids) for one in samples), 4096)
    if replayed:
        with torch.no_grad(), routing.recording(policy) as choices:
            token_logprobs(policy, microbatch)
        microbatch.routed_experts = routing.stacked(choices)
    PolicyGradient().loss(token_logprobs(policy, microbatch), microbatch).backward()
    assert uses_trees(policy)
    assert tiny.relative_error(tiny.flat_gradient(policy), tiny.padded_gradient(reference, samples)) < 1e-4


def test_compile_layers_warns_of_all_that_it_leaves_out():
    module = make_module(tiny.make_model("qwen3_next"), compile_layers=True, router_aux_loss_coef=0.1)
    trainer = L.Trainer(accelerator="cpu", logger=False)
    with pytest.warns(UserWarning, match="leaves out") as caught:
        Policy(trainer, module, replay_routing=True).ready(offload=False)
    for part in ("recurrent layers", "`replay_routing`", "`router_aux_loss_coef`"):
        assert any(part in str(warning.message) for warning in caught)
