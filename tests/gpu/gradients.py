import tempfile
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
from transformers import AutoModelForCausalLM

from lightning_rollout import PolicyGradient, PolicyModule, TransformersEngine, token_logprobs
from lightning_rollout.data.packing import Sample, pack
from lightning_rollout.errors import InputError
from lightning_rollout.policy import image_layout, prepare
from lightning_rollout.policy.experts import autocast_experts
from lightning_rollout.policy.fusion import fuse
from lightning_rollout.records import Completion, Sampling
from tests import families, tiny
from tests.gpu import ON_THE_STUB, require
from tests.runs import fit
from tests.support import strategies


def on_trees(model, device, vision=None):
    prepare.train_without_noise(model.to(device))
    prepare.ready_head(model, device)
    autocast_experts(model)
    reason = prepare.enable_trees(model, device, vision)
    require(reason is None, f"no trees: {reason}")
    return model


def check_gradients(device, kind, compiled=False, **changes):
    """Trees against padded rows, in fp32 and under bf16 autocast. In the control, siblings see each other."""
    reference = tiny.make_model(kind, **changes).to(device).eval()
    reference.set_attn_implementation("eager")
    policy = on_trees(tiny.make_model(kind, **changes), device)
    if compiled:
        fuse(policy)
    samples = tiny.make_samples(prompts=2, longest=80) if ON_THE_STUB else tiny.make_samples(longest=200)
    expected = tiny.padded_gradient(reference, samples)
    exact = max(tiny.relative_error(tiny.packed_gradient(policy, samples, size), expected) for size in (300, 4096))
    with torch.autocast(device.type, torch.bfloat16, cache_enabled=False):
        mixed = tiny.relative_error(tiny.packed_gradient(policy, samples), expected)
    wrong = tiny.relative_error(gradient_under_a_causal_mask(policy, samples), expected)
    finding = f"relative error {exact:.1e} in fp32, {mixed:.1e} in bf16 (a wrong mask: {wrong:.2f})"
    return require(exact < 1e-3 and mixed < 0.15 < wrong, finding)


def check_gradients_with_images(device, family):
    """Trees against separate rows, in fp32. In the control, trees take the images' tokens for text."""
    reference = families.make_model(family).to(device).eval()
    reference.set_attn_implementation("eager")
    vision = families.make_vision(family, reference)
    policy = on_trees(families.make_model(family), device, vision)
    samples = families.make_samples(vision)[::2]
    expected = families.gradient_of_rows(reference, samples, vision)
    exact = tiny.relative_error(families.gradient_of_trees(policy, samples, vision), expected)
    image_layout.set_layout(policy, image_layout.ImageLayout(vision.token_id))
    with mock.patch("lightning_rollout.policy.logprobs.rotary_positions", lambda *given: given[-1].position_ids[None]):
        wrong = tiny.relative_error(families.gradient_of_trees(policy, samples, vision), expected)
    return require(exact < 1e-3 and wrong > 0.05, f"relative error {exact:.1e} (images as text: {wrong:.2f})")


def check_fla(device):
    """Its kernels against Transformers' fallback on the CPU, with one call for each depth and no padding."""
    from fla.ops.gated_delta_rule.chunk import ChunkGatedDeltaRuleFunction as Kernel

    prompt = [7 + place % 50 for place in range(150)]
    answers = [[20 + number] * length for number, length in enumerate((3, 20, 400))]
    samples = [Sample([Completion(prompt, one, [-4.0] * len(one), "length", 0)], 1.0) for one in answers]
    sizes = {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "max_position_embeddings": 1024}
    expected = tiny.padded_gradient(families.make_model("qwen3_next", **sizes).eval(), samples)
    # The stub would take minutes to time every configuration of a kernel.
    untuned = mock.patch("triton.runtime.Autotuner._bench", return_value=[1.0] * 3)
    with untuned if ON_THE_STUB else nullcontext():
        policy = on_trees(families.make_model("qwen3_next", **sizes), device)
        with mock.patch.object(Kernel, "apply", side_effect=Kernel.apply) as calls:
            error = tiny.relative_error(tiny.packed_gradient(policy, samples).cpu(), expected)
    tokens = [call.args[0].shape[:2].numel() for call in calls.call_args_list]
    return require(error < 1e-2 and tokens == [150, 420], f"relative error {error:.1e}, in calls of {tokens} tokens")


def gradient_under_a_causal_mask(model, samples):
    model.zero_grad()
    (packed,) = pack(samples, Sampling(1), 1 / sum(len(sample.turns[0].token_ids) for sample in samples), 1 << 20)
    ends = torch.full_like(packed.subtree_ends, len(packed.input_ids))
    microbatch = replace(packed, subtree_ends=ends).to(model.device)
    PolicyGradient().loss(token_logprobs(model, microbatch), microbatch).backward()
    return tiny.flat_gradient(model)


def check_many_models(device):
    """A process can hold more shapes of model than torch's limit on graphs, which is 1 here to save time."""
    with torch._dynamo.config.patch(recompile_limit=1):
        reasons = [prepare.enable_trees(tiny.make_model(head_dim=size).to(device), device) for size in (16, 64)]
        with mock.patch("lightning_rollout.policy.compiling._MOST_GRAPHS", 1):
            limited = prepare.enable_trees(tiny.make_model(head_dim=128).to(device), device)
    return require(
        reasons == [None, None] and limited, f"no reason against trees: {reasons} (at the limit: {limited:.40})"
    )


class InferenceNorm(torch.nn.Module):
    """As the Hub's kernels for inference are: the right values, and no backward pass."""

    has_backward = False

    @torch.no_grad()
    def forward(self, hidden_states):
        return type(self).forward(self, hidden_states)


def hub_that_serves_inference_norms():
    def load(repository):
        if "RMSNorm" not in repository.layer_name:
            raise FileNotFoundError(repository)
        return InferenceNorm

    return mock.patch("kernels.LayerRepository.load", load)


def check_hub_kernels(device):
    """After a validation, the gradient is still a plain model's. In the control the kernels stay, and are found."""

    def gradient(model):
        module = PolicyModule(model, 0.0)
        data = {"val": tiny.make_rows(2), "prompts_per_step": 2}
        options = {"accelerator": device.type, "max_steps": 1, "default_root_dir": folder}
        return fit(engine, module, data, {"max_completion_length": 3}, **options).gradients[0]

    def loaded(**options):
        return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, **options).to(device)

    with tempfile.TemporaryDirectory() as folder:
        source = strategies.save_model(Path(folder, "llama"))
        with strategies.started(TransformersEngine(), source, device) as engine, hub_that_serves_inference_norms():
            expected = gradient(loaded(use_kernels=False))
            errors = [tiny.relative_error(gradient(model), expected) for model in (source, loaded(use_kernels=True))]
            stuck = loaded(use_kernels=True).train().eval()
            stuck._use_kernels = False  # so that nothing knows to take them out
            try:
                refusal = f"not refused, with an error of {tiny.relative_error(gradient(stuck), expected):.2f}"
            except InputError as error:
                refusal = str(error).partition(" in ")[0]
    finding = f"relative error {errors[0]:.0e} by name, {errors[1]:.0e} given (with the kernels: {refusal})"
    return require(max(errors) < 1e-4 and refusal.startswith("No gradient"), finding)
