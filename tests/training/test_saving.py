"""Checkpoints and exports, and the module's late reading of its weights."""

import os
import pickle
from pathlib import Path

import pytest
import requests
import torch
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM

from lightning_rollout import ExportModel, PolicyModule
from lightning_rollout.errors import InputError
from lightning_rollout.records import Completion
from lightning_rollout.utils import disk
from tests import tiny
from tests.runs import fit, make_module
from tests.support.servers import vllm_serve

IDS = torch.tensor([[3, 9, 20, 7]])


def test_a_save_clears_what_a_crash_left_and_never_replaces_a_plain_folder(transformers_engine):
    trainer = fit(transformers_engine, max_steps=1).trainer
    Path("saved/.last.ckpt.saving/half").mkdir(parents=True)
    trainer.save_checkpoint("saved/last.ckpt")
    assert os.listdir("saved") == ["last.ckpt"]
    with pytest.raises(IsADirectoryError, match="holds no checkpoint"):
        trainer.save_checkpoint("saved")


@pytest.mark.parametrize("can_swap", [True, False])
def test_a_folder_replaces_a_folder(can_swap, monkeypatch):
    for name in ("new", "target"):
        Path(name).mkdir()
        Path(name, f"of-{name}").touch()
    if not can_swap:
        monkeypatch.setattr(disk, "_RENAME_EXCHANGE", 1 << 20)
    disk.replace_atomically(Path("new"), Path("target"))
    assert (sorted(os.listdir()), os.listdir("target")) == (["new", "target"], ["of-new"])


@pytest.mark.parametrize(("kind", "tied"), [("qwen3_moe", False), ("gpt2", True), ("gemma3_text", True)])
def test_an_export_is_the_model(kind, tied):
    model = tiny.make_model(kind, tie_word_embeddings=tied).eval()
    make_module(model).save_pretrained("saved")
    loaded, found = AutoModelForCausalLM.from_pretrained("saved", output_loading_info=True)
    assert not any(found.values())
    assert torch.equal(loaded(IDS).logits, model(IDS).logits)


def test_a_temperature_without_do_sample_is_exported():
    model = tiny.make_model()
    model.generation_config.temperature = 0.6
    make_module(model).save_pretrained("saved")
    exported = AutoModelForCausalLM.from_pretrained("saved").generation_config
    assert (exported.temperature, exported.eos_token_id) == (0.6, tiny.EOS)


def test_a_head_that_was_untied_by_hand_is_exported():
    model = tiny.make_model()
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    make_module(model).save_pretrained("saved")
    assert torch.equal(AutoModelForCausalLM.from_pretrained("saved").lm_head.weight, model.lm_head.weight)


def test_an_adapter_alone_and_never_beside_full_weights():
    module = make_module(peft_config=LoraConfig(init_lora_weights=False))
    module.save_pretrained("adapter", merge=False)
    assert not Path("adapter/model.safetensors").exists()
    assert torch.equal(PeftModel.from_pretrained(tiny.make_model(), "adapter")(IDS).logits, module.model(IDS).logits)
    with pytest.raises(InputError, match="another kind of export"):
        module.save_pretrained("adapter")


def test_vllm_serve_loads_what_the_callback_exports(transformers_engine):
    module = make_module(learning_rate=0.03, peft_config=LoraConfig(target_modules="all-linear"))
    fit(transformers_engine, module, callbacks=[ExportModel("out", 2)], max_steps=4, accumulate_grad_batches=2)
    assert sorted(folder.name for folder in Path("out").glob("step-*")) == ["step-2", "step-4"]
    request = {"prompt": IDS[0].tolist(), "max_tokens": 24, "logprobs": 0, "ignore_eos": True, "return_token_ids": True}
    with vllm_serve("out") as url:
        reply = requests.post(f"{url}/v1/completions", json=request).json()
    (choice,) = reply["choices"]
    served = [Completion(request["prompt"], choice["token_ids"], choice["logprobs"]["token_logprobs"], "length", 0)]
    assert tiny.logprob_gap(module.model, served) < 0.1
    assert tiny.logprob_gap(tiny.make_model(), served) > 0.25


@pytest.mark.parametrize(
    "use",
    [
        lambda module: module.model.state_dict(),
        lambda module: dict(module.named_parameters(remove_duplicate=False)),
        lambda module: module.state_dict(),
        lambda module: pickle.loads(pickle.dumps(module)).state_dict(),
    ],
)
def test_weights_that_are_read_late_are_there_for_any_use(model_folder, use):
    torch.testing.assert_close(
        list(use(PolicyModule(model_folder)).values()), list(tiny.make_model().state_dict().values())
    )


def test_a_cast_and_a_checkpoint_reach_weights_that_are_read_late(transformers_engine, model_folder):
    assert PolicyModule(model_folder).double().model.dtype == torch.float64
    run = fit(transformers_engine, max_steps=1)
    run.trainer.save_checkpoint("a.ckpt")
    loaded = PolicyModule.load_from_checkpoint("a.ckpt", model=model_folder)
    torch.testing.assert_close(loaded.state_dict(), run.module.state_dict(), atol=0, rtol=0)
