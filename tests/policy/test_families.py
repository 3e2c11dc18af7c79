"""Each family that people train, with and without LoRA: its gradient on trees, and its export."""

import copy

import pytest
import torch
import transformers
from peft import LoraConfig

from lightning_rollout import PolicyModule
from lightning_rollout.policy import prepare
from lightning_rollout.policy.activations import estimated_bytes, measured_bytes
from lightning_rollout.policy.adapters import ready_adapter
from lightning_rollout.policy.experts import autocast_experts
from lightning_rollout.policy.layers import enable_checkpointing
from lightning_rollout.policy.logprobs import uses_trees
from lightning_rollout.records import Chunking
from lightning_rollout.weights.export import unwrap
from tests import families, tiny
from tests.tiny import CPU


@pytest.fixture(scope="module", params=families.FAMILIES)
def source(request, tmp_path_factory):
    return families.save(request.param, tmp_path_factory.mktemp("families") / request.param)


@pytest.fixture(params=["whole", "lora"])
def module(request, source):
    """As it is given by name, after some training."""
    lora = LoraConfig(r=4, target_modules="all-linear") if request.param == "lora" else None
    module = PolicyModule(source, peft_config=lora)
    torch.manual_seed(0)
    tiny.perturb(module.model, 0.03)
    return module


def test_trees_give_the_gradient_of_separate_rows(source, module):
    policy = module.model
    vision = families.make_vision(source.name, policy)
    samples = families.make_samples(vision)
    reference = copy.deepcopy(policy).eval()
    unwrap(reference).set_attn_implementation("eager")
    expected = families.gradient_of_rows(reference, samples, vision)

    ready_adapter(policy)
    prepare.train_without_noise(policy)
    prepare.check_head(policy, CPU)
    autocast_experts(policy)
    assert prepare.enable_trees(policy, CPU, vision) is None
    assert uses_trees(policy)
    assert tiny.relative_error(families.gradient_of_trees(policy, samples, vision), expected) < 1e-4
    assert (
        tiny.relative_error(families.gradient_of_trees(policy, samples, vision, chunking=Chunking(150)), expected)
        < 1e-4
    )
    enable_checkpointing(unwrap(policy))
    assert tiny.relative_error(families.gradient_of_trees(policy, samples, vision, max_tokens=200), expected) < 1e-4
    # The few numbers of a sink or a decay would not show in the whole gradient.
    for (name, ours), theirs in zip(policy.named_parameters(), reference.parameters(), strict=True):
        if ours.requires_grad:
            assert (ours.grad - theirs.grad).norm() <= 1e-3 * theirs.grad.norm() + 1e-6 * expected.norm(), name


@torch.no_grad()
def test_the_export_has_the_architecture_and_gives_the_same_logits(source, module):
    vision = families.make_vision(source.name, module.model)
    turn = families.make_samples(vision)[0].turns[0]
    expected = families.row_logits(module.model.eval(), turn, vision)
    assert prepare.enable_trees(module.model, CPU, vision) is None
    module.save_pretrained("export")

    (architecture,) = transformers.AutoConfig.from_pretrained(source).architectures
    assert transformers.AutoConfig.from_pretrained("export").architectures == [architecture]
    exported, found = getattr(transformers, architecture).from_pretrained("export", output_loading_info=True)
    assert not any(found.values())
    assert tiny.relative_error(families.row_logits(exported, turn, vision), expected) < 1e-4
    untrained = getattr(transformers, architecture).from_pretrained(source)
    assert tiny.relative_error(families.row_logits(untrained, turn, vision), expected) > 1e-2


def test_its_memory_can_be_planned(source):
    model = families.make_model(source.name)
    assert prepare.enable_trees(model.train(), CPU) is None
    assert estimated_bytes(model, 4).keys > 0 and measured_bytes(model, CPU).all_layers > 0


def test_in_bf16_the_probe_admits_it(source):
    model = families.make_model(source.name).bfloat16().eval()
    assert prepare.enable_trees(model, CPU, families.make_vision(source.name, model)) is None
