"""Checkpoints that are published quantised, and quantisation that cannot be trained."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, FineGrainedFP8Config, Mxfp4Config

from lightning_rollout import PolicyModule
from lightning_rollout.errors import InputError
from lightning_rollout.patches.bitsandbytes import is_quantised
from lightning_rollout.policy.loading import ModelSource
from lightning_rollout.policy.quantisation import ready_quantised
from lightning_rollout.weights.export import Export
from tests import tiny
from tests.support.adapters import NF4, all_linear

IDS = torch.tensor([[3, 9, 20, 7, 11]])
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def publish(model, settings, pack=lambda name, weight: {name: weight}):
    """`pack` gives the tensors that stand for a weight, and changes the weight to the values that they hold."""
    tiny.make_tokenizer().save_pretrained("published")
    model.save_pretrained("published")
    weights = model.state_dict()
    stored = load_file("published/model.safetensors")
    packed = {name: tensor for key in stored for name, tensor in pack(key, weights[key]).items()}
    save_file(packed, "published/model.safetensors")
    config = Path("published/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": settings}))
    return model


def in_fp8():
    def pack(name, weight):
        if "proj" not in name:
            return {name: weight}
        codes = (weight * 64).to(torch.float8_e4m3fn)
        weight.copy_(codes.float() / 64)
        return {name: codes, f"{name}_scale_inv": torch.full([size // 32 for size in weight.shape], 1 / 64)}

    return publish(tiny.make_model(), {"quant_method": "fp8", "weight_block_size": [32, 32]}, pack)


def in_mxfp4():
    def pack(name, weight):
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return {name: weight}
        codes = torch.randint(16, weight.mT.shape)
        weight.copy_(FP4_VALUES[codes].mT / 16)
        blocks = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8).unflatten(-1, (-1, 16))
        return {f"{name}_blocks": blocks, f"{name}_scales": torch.full_like(blocks[..., 0], 127 - 4).contiguous()}

    return publish(tiny.make_model("gpt_oss"), {"quant_method": "mxfp4"}, pack)


def in_compressed_tensors():
    def pack(name, weight):
        if "proj" not in name:
            return {name: weight}
        codes = (weight * 128).round().clamp(-127, 127)
        weight.copy_(codes / 128)
        return {name: codes.to(torch.int8), f"{name}_scale": torch.full((len(weight), 1), 1 / 128)}

    int8 = {"num_bits": 8, "type": "int", "symmetric": True}
    inputs = int8 | {"strategy": "token", "dynamic": True}
    group = {"targets": ["Linear"], "weights": int8 | {"strategy": "channel"}, "input_activations": inputs}
    settings = {"quant_method": "compressed-tensors", "format": "int-quantized", "quantization_status": "compressed"}
    return publish(tiny.make_model(), settings | {"config_groups": {"all": group}, "ignore": ["lm_head"]}, pack)


def in_bitsandbytes(config):
    tiny.make_model().save_pretrained("plain")
    tiny.make_tokenizer().save_pretrained("published")
    model = AutoModelForCausalLM.from_pretrained("plain", quantization_config=config, device_map="cpu")
    model.save_pretrained("published")
    return model.dequantize(torch.float32)


PUBLISHED = {
    "fp8": in_fp8,
    "mxfp4": in_mxfp4,
    "compressed-tensors": in_compressed_tensors,
    "nf4": lambda: in_bitsandbytes(NF4),
    "int8": lambda: in_bitsandbytes(BitsAndBytesConfig(load_in_8bit=True)),
}


@pytest.mark.parametrize("has_adapter", [False, True])
@pytest.mark.parametrize("method", PUBLISHED)
def test_a_published_checkpoint_trains_and_is_exported_dequantised(method, has_adapter):
    expected = PUBLISHED[method]()(IDS).logits
    module = PolicyModule("published", peft_config=all_linear() if has_adapter else None)
    ready_quantised(module.model, is_sharded=False)
    torch.testing.assert_close(module.model(input_ids=IDS).logits, expected, atol=1e-4, rtol=0)
    assert any(map(is_quantised, module.parameters())) == (method == "nf4" and has_adapter)
    assert has_adapter or all(weight.requires_grad and weight.dtype == torch.float32 for weight in module.parameters())
    module.save_pretrained("out")
    exported, found = AutoModelForCausalLM.from_pretrained("out", output_loading_info=True)
    assert not any(found.values()) and not hasattr(exported.config, "quantization_config")
    torch.testing.assert_close(exported(IDS).logits, expected, atol=1e-4, rtol=0)


def test_shapes_alone_have_the_sizes_of_a_4_bit_model(model_folder):
    source = ModelSource(str(model_folder), {"quantization_config": NF4}, all_linear())
    real = source.load()
    shapes = replace(source, shapes_only=True).load()
    assert [weight.nbytes for weight in shapes.parameters()] == [weight.nbytes for weight in real.parameters()]
    assert Export(shapes, tiny.CPU).contents(torch.bfloat16) == Export(real, tiny.CPU).contents(torch.bfloat16)


@pytest.mark.parametrize(
    ("published", "requested", "peft_config", "message"),
    [
        ({"quant_method": "gptq", "bits": 4}, None, all_linear(), "gptq, which Transformers cannot dequantise"),
        ({"quant_method": "mxfp4"}, NF4, all_linear(), "mxfp4 already"),
        (None, NF4, None, "Add a `peft_config`"),
        (None, BitsAndBytesConfig(load_in_8bit=True), all_linear(), "load_in_4bit"),
        (None, FineGrainedFP8Config(), all_linear(), "load_in_4bit"),
    ],
)
def test_what_cannot_be_trained_is_refused_before_any_weight_is_read(published, requested, peft_config, message):
    publish(tiny.make_model(), published)
    Path("published/model.safetensors").unlink()
    with pytest.raises(InputError, match=message):
        PolicyModule("published", peft_config=peft_config, model_init_kwargs={"quantization_config": requested})


def test_asking_for_dequantised_weights_is_taken(model_folder):
    expected = in_mxfp4()(IDS).logits
    options = {"quantization_config": Mxfp4Config(dequantize=True)}
    torch.testing.assert_close(PolicyModule("published", model_init_kwargs=options).model(IDS).logits, expected)
    assert PolicyModule(model_folder, model_init_kwargs=options).model.dtype == torch.float32


def test_a_loaded_model_needs_4_bits_an_adapter_and_whole_weights(model_folder):
    def loaded(config, **options):
        model = AutoModelForCausalLM.from_pretrained(model_folder, quantization_config=config, device_map="cpu")
        return PolicyModule(model, **options).model

    with pytest.raises(InputError, match="Give its name"):
        ready_quantised(loaded(BitsAndBytesConfig(load_in_8bit=True), peft_config=all_linear()), is_sharded=False)
    with pytest.raises(InputError, match="Add a `peft_config`"):
        ready_quantised(loaded(NF4), is_sharded=False)
    with pytest.raises(InputError, match="cannot be sharded"):
        ready_quantised(loaded(NF4, peft_config=all_linear()), is_sharded=True)
