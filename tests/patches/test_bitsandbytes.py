"""What patches/bitsandbytes.py assumes."""

import pytest
import torch
from bitsandbytes.nn import Linear4bit

from lightning_rollout.patches import bitsandbytes as patches
from tests import tiny
from tests.support.adapters import NF4

INPUTS = torch.linspace(-1, 1, 128).view(2, 64)


@pytest.mark.parametrize("has_reordered", [False, True])
def test_a_layer_computes_with_its_dequantised_weight_also_in_eval_mode(has_reordered):
    layer = Linear4bit(64, 32, bias=False, quant_type="nf4")
    original = layer.weight.data.clone()
    assert not patches.is_quantised(layer.weight) and not patches.is_quantised(original)
    layer = layer.to("cpu").eval()
    if has_reordered:
        layer(INPUTS)
    patches.keep_codes_in_order(layer)
    outputs = layer(INPUTS)
    assert patches.is_quantised(layer.weight) and patches.unpacked_shape(layer.weight) == (32, 64)
    torch.testing.assert_close(outputs, INPUTS @ patches.dequantised(layer.weight).T)
    assert tiny.relative_error(patches.dequantised(layer.weight), original) < 0.12


def test_shapes_without_values_can_be_quantised():
    model = tiny.make_model().to("meta")
    patches.quantise_shapes(model, NF4)
    weight = model.model.layers[0].mlp.up_proj.weight
    assert weight.is_meta and weight.nbytes == 128 * 64 / 2 and patches.unpacked_shape(weight) == (128, 64)
    assert not patches.is_quantised(model.lm_head.weight)
