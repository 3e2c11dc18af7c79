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
    (lora,) = patches.active_loras(layer)
    assert isinstance(lora, patches.Lora)
    assert (lora.rank, lora.scaling, lora.transposed) == (2, 3, transposed)
    torch.testing.assert_close(model(INPUTS), base(INPUTS) + lora.scaling * INPUTS @ (lora.up @ lora.down).T)


def test_a_disabled_or_merged_adapter_is_not_active():
    model, layer = adapted()
    with model.disable_adapter():
        assert patches.active_loras(layer) == []
    model.merge_adapter()
    assert patches.active_loras(layer) == []


def test_weights_are_told_by_name():
    model, _ = adapted(init_lora_weights=True)
    for name, weight in model.named_parameters():
        assert patches.is_lora_weight(name) == weight.requires_grad
        assert patches.is_lora_up_weight(name) == (not weight.any())


def test_a_scaling_of_zero_leaves_the_base():
    model, layer = adapted()
    (scalings,) = patches.lora_scalings(model)
    assert scalings == {"default": 3}
    scalings["default"] = 0.0
    torch.testing.assert_close(model(INPUTS), layer.get_base_layer()(INPUTS))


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
