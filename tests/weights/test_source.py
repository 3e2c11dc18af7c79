"""An export has the form of the checkpoint that its model was read from, and keeps what did not train."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, GenerationConfig

from lightning_rollout import PolicyModule
from tests import families, tiny
from tests.runs import make_module

IDS = torch.tensor([[3, 9, 20, 7]])
SOURCE = Path("source/model.safetensors")
DRAFT_HEAD = {"mtp.fc.weight": torch.arange(6.0).bfloat16(), "model.layers.61.eh_proj.weight": torch.ones(2, 2)}


def add_to_source(weights):
    save_file({key: weight.clone() for key, weight in load_file(SOURCE).items()} | weights, SOURCE)


def train_and_export(module):
    """Returns the export's weights."""
    tiny.perturb(module.model)
    module.save_pretrained("export")
    return load_file("export/model.safetensors")


def assert_same_logits(loader, model):
    loaded, found = loader.from_pretrained("export", output_loading_info=True)
    assert not found["missing_keys"]
    assert torch.equal(loaded(IDS).logits, model.eval()(IDS).logits)


@pytest.mark.parametrize("family", ["qwen3_5", "deepseek_v3", "mixtral", "gemma3"])
def test_an_export_has_its_sources_keys_and_draft_head(family):
    families.save(family, "source")
    add_to_source(DRAFT_HEAD)
    module = PolicyModule("source")
    exported = train_and_export(module)
    source = load_file(SOURCE)
    assert exported.keys() == source.keys()
    assert all(torch.equal(exported[key], weight) for key, weight in DRAFT_HEAD.items())
    assert not any(torch.equal(exported[key], source[key]) for key in source if ".layers.1." in key and "proj" in key)
    assert_same_logits(type(module.model), module.model)


def test_a_model_that_was_loaded_as_text_alone_is_exported_whole():
    families.save("qwen3_5", "source")
    model = AutoModelForCausalLM.from_pretrained("source")
    assert not hasattr(model.config, "vision_config")
    exported = train_and_export(make_module(model))
    source = load_file(SOURCE)
    assert exported.keys() == source.keys()
    assert {key for key in source if torch.equal(exported[key], source[key])} == {k for k in source if "visual" in k}
    assert json.loads(Path("export/config.json").read_text())["architectures"] == ["Qwen3_5ForConditionalGeneration"]
    assert_same_logits(AutoModelForCausalLM, model)
    whole = AutoModelForImageTextToText.from_pretrained("export")
    torch.testing.assert_close(whole(IDS).logits, model(IDS).logits)


def test_a_trained_weight_is_not_kept_under_its_older_name():
    model = tiny.make_model("gpt2")
    model.transformer.save_pretrained("source")  # as GPT-2 is published: without the prefix
    add_to_source({"lm_head.weight": model.lm_head.weight.detach().clone()})
    model = AutoModelForCausalLM.from_pretrained("source")
    assert all(key.startswith("transformer.") for key in train_and_export(make_module(model)))
    assert_same_logits(AutoModelForCausalLM, model)


def test_nor_under_a_name_that_only_the_user_knows():
    tiny.make_model().save_pretrained("source")
    save_file({key.replace("mlp", "own"): weight.clone() for key, weight in load_file(SOURCE).items()}, SOURCE)
    model = AutoModelForCausalLM.from_pretrained("source", key_mapping={"own": "mlp"})
    with pytest.warns(UserWarning, match="are not the model's"):
        assert not any("own." in key for key in train_and_export(make_module(model)))
    assert_same_logits(AutoModelForCausalLM, model)


def test_layers_that_were_cut_off_stay_out():
    tiny.make_model().save_pretrained("source")
    model = AutoModelForCausalLM.from_pretrained("source", num_hidden_layers=1)
    assert not any(".layers.1." in key for key in train_and_export(make_module(model)))


def test_a_quantised_sources_scales_and_codes_stay_out():
    tiny.make_model("qwen3_moe").save_pretrained("source")
    module = make_module(AutoModelForCausalLM.from_pretrained("source"))
    plain = load_file(SOURCE).keys()
    config = json.loads(Path("source/config.json").read_text())
    Path("source/config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "fp8"}}))
    scales = ["mlp.experts.0.up_proj.weight_scale_inv", "self_attn.q_proj.weight.absmax", "self_attn.k_proj.qweight"]
    add_to_source(DRAFT_HEAD | {f"model.layers.0.{name}": torch.ones(1) for name in scales})
    assert train_and_export(module).keys() == plain | DRAFT_HEAD.keys()
    add_to_source({"mtp.proj.weight": torch.ones(2).to(torch.float8_e4m3fn)})
    with pytest.warns(UserWarning, match="holds them quantised"):
        assert train_and_export(module).keys() == plain


def test_a_source_that_has_gone_draws_a_warning():
    tiny.make_model().save_pretrained("source")
    model = AutoModelForCausalLM.from_pretrained(Path("source").absolute())
    shutil.rmtree("source")
    with pytest.warns(UserWarning, match="such as a draft head"):
        train_and_export(make_module(model))
    assert_same_logits(AutoModelForCausalLM, model)


def test_a_base_model_stops_where_its_chat_template_ends_a_turn():
    tokenizer = tiny.make_tokenizer(tiny.WORDS[:-1], tiny.TEMPLATE.replace("</s>", "<|im_end|>"))
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_end|>"]})
    module = make_module(tokenizer=tokenizer)
    module.save_pretrained("export")
    assert GenerationConfig.from_pretrained("export").eos_token_id == [tiny.EOS, tiny.VOCABULARY - 1]
    assert module.model.generation_config.eos_token_id == tiny.EOS
