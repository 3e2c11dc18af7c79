"""What patches/peft.py assumes."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers.pytorch_utils import Conv1D

from lightning_rollout.patches import peft as patches

INPUTS = torch.linspace(-1, 1, 8).view(2, 4)


def adapted(base=None, **options):
    """The model, and its one adapted layer."""
    model = nn.Sequential(base or nn.Linear(4, 3))
    config = LoraConfig(r=2, lora_alpha=6, target_modules=["0"], **{"init_lora_weights": False} | options)
    return get_peft_model(model, config), model[0]


@pytest.mark.parametrize("transposed", [False, True])
def test_a_layer_adds_its_scaled_product_to_the_base(transposed):
    base = Conv1D(3, 4) if transposed else nn.Linear(4, 3)
    model, layer = adapted(base, fan_in_fan_out=transposed)
    assert [module for module in model.modules() if patches.is_adapted(module)] == [layer]
    assert layer.get_base_layer() is base
    (lora,) = patches.active_loras(layer)["weight"]
    assert isinstance(lora, patches.Lora)
    assert (lora.rank, lora.scaling, lora.transposed) == (2, 3, transposed)
    torch.testing.assert_close(model(INPUTS), base(INPUTS) + lora.scaling * INPUTS @ (lora.up @ lora.down).T)


def test_a_disabled_or_merged_adapter_is_not_active():
    model, layer = adapted()
    with model.disable_adapter():
        assert patches.active_loras(layer) == {}
    model.merge_adapter()
    assert patches.active_loras(layer) == {}


def test_weights_are_told_by_name():
    model, _ = adapted(init_lora_weights=True)
    for name, weight in model.named_parameters():
        assert patches.is_lora_weight(name) == patches.is_adapter_weight(name) == weight.requires_grad
        assert patches.is_lora_up_weight(name) == (not weight.any())


@pytest.mark.parametrize("use_dora", [False, True])
def test_without_its_adapter_a_layer_is_its_base(use_dora):
    model, layer = adapted(use_dora=use_dora)
    before = model(INPUTS)
    with patches.without_adapter(model):
        torch.testing.assert_close(model(INPUTS), layer.get_base_layer()(INPUTS))
    assert torch.equal(model(INPUTS), before)
    assert patches.lora_scalings(model) == [{"default": 3}]
    assert patches.reads_childrens_weights(layer) == use_dora


def test_dora_gives_each_row_its_magnitude():
    model, layer = adapted(nn.Linear(4, 3, bias=False), use_dora=True)
    (lora,) = patches.active_loras(layer)["weight"]
    lora.magnitude.data.uniform_(1, 2)
    weight = layer.get_base_layer().weight + lora.scaling * lora.up @ lora.down
    weight = weight / weight.norm(dim=1, keepdim=True) * lora.magnitude[:, None]
    torch.testing.assert_close(model(INPUTS), INPUTS @ weight.T)


def test_a_module_to_save_is_held_twice():
    inner = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 2))
    model = get_peft_model(inner, LoraConfig(target_modules=["0"], modules_to_save=["1"]))
    assert [module for module in model.modules() if patches.has_trained_copy(module)] == [inner[1]]
    assert all(patches.is_adapter_weight(name) == weight.requires_grad for name, weight in model.named_parameters())
    before = model(INPUTS)
    original, copy = patches.original_and_running(inner[1])
    copy.weight.data += 1
    assert not torch.equal(model(INPUTS), before)
    with patches.without_adapter(model):
        assert torch.equal(model(INPUTS), before)
        assert inner[1].weight is original.weight and copy.weight.requires_grad
    assert inner[1].weight is copy.weight


class Experts(nn.Module):
    def __init__(self, is_transposed):
        super().__init__()
        self.is_transposed = is_transposed
        self.first = nn.Parameter(torch.randn(3, 4, 5))
        self.second = nn.Parameter(torch.randn(3, 5, 4))

    def forward(self, inputs):
        self.own_in_call = len(list(self.parameters(recurse=False)))
        return inputs @ self.first @ self.second


@pytest.mark.parametrize("is_transposed", [False, True])
def test_stacks_of_experts_get_the_products_of_their_factors(is_transposed):
    experts = Experts(is_transposed)
    inner = nn.Sequential(experts)
    config = LoraConfig(r=2, target_modules=[], target_parameters=["first", "second"], init_lora_weights=False)
    model = get_peft_model(inner, config)
    assert patches.adapts_a_parameter(inner[0]) and not patches.adapts_a_parameter(adapted()[1])
    weights = {}
    for name, (lora,) in patches.active_loras(inner[0]).items():
        left, right = lora.factors(lora.down, lora.up)
        weights[name] = getattr(experts, name) + lora.scaling * left @ right
    expected = INPUTS @ weights["first"] @ weights["second"]
    torch.testing.assert_close(model(INPUTS), expected, atol=1e-4, rtol=1e-5)
    assert experts.own_in_call == 0
    patches.adapt_parameters_as_attributes(model)
    torch.testing.assert_close(model(INPUTS), expected, atol=1e-4, rtol=1e-5)
    assert experts.own_in_call == 2 and isinstance(experts.first, nn.Parameter)


def test_the_condition_for_casts_is_asked_at_each_call():
    model, layer = adapted()
    seen = []
    layer.lora_A["default"].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].dtype))
    condition = []
    patches.cast_inputs_only_while(model, condition)
    with torch.autocast("cpu", torch.bfloat16):
        model(INPUTS.bfloat16())
        condition.append("now true")
        model(INPUTS.bfloat16())
    assert seen == [torch.bfloat16, torch.float32]
