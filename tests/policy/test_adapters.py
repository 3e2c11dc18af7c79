"""Each kind of adapter: on the engine, as the reference, in a checkpoint and in an export."""

from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from lightning_rollout import PolicyModule, make_algorithm, reference_logprobs, token_logprobs
from lightning_rollout.data.packing import pack
from lightning_rollout.errors import InputError
from lightning_rollout.patches.bitsandbytes import is_quantised
from lightning_rollout.patches.peft import Lora
from lightning_rollout.policy.adapters import ready_adapter
from lightning_rollout.policy.experts import autocast_experts
from lightning_rollout.records import Sampling
from lightning_rollout.weights.export import Export
from lightning_rollout.weights.merging import merged
from lightning_rollout.weights.shards import Layout, Shard
from tests import tiny
from tests.runs import fit, make_module
from tests.support.adapters import NF4, all_linear, dora_with_copies, save_adapter
from tests.support.strategies import GAP

IDS = torch.tensor([[3, 9, 20, 7, 11]])
WITH_KL = make_algorithm("grpo", beta=0.1)
IN_4_BITS = {"quantization_config": NF4}


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


def logits(model):
    return model.train()(input_ids=IDS).logits.detach()


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


# Each gives a module's arguments, from the folder of the base. "plain" and "dora" are folders of adapters.
KINDS = {
    "dora with copies": lambda base: {"model": base, "peft_config": dora_with_copies()},
    "folder": lambda _: {"model": "dora"},
    "frozen": lambda base: {"model": PeftModel.from_pretrained(load(base), "dora")},
    "loaded by transformers": lambda _: {"model": load("plain")},
    "qlora": lambda base: {"model": base, "peft_config": all_linear(), "model_init_kwargs": IN_4_BITS},
    "loaded qlora": lambda base: {"model": PeftModel.from_pretrained(load(base, **IN_4_BITS), "plain")},
}


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_is_sampled_resumed_and_exported_and_began_as_its_reference(transformers_engine, model_folder, kind):
    def module():
        torch.manual_seed(0)
        return PolicyModule(**KINDS[kind](model_folder), learning_rate=0.01, algorithm=WITH_KL)

    save_adapter(model_folder, "plain")
    saved = save_adapter(model_folder, "dora", dora_with_copies())
    start = module().model
    if kind in ("folder", "frozen"):
        assert_same(logits(start), logits(saved))
    if kind == "loaded by transformers":
        assert_same(logits(start), logits(load("plain")))
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
    whole = fit(transformers_engine, module(), callbacks=[saver], enable_checkpointing=True)
    trained = logits(whole.module.model)
    assert (trained - logits(start)).abs().max() > 0.1
    assert max(metrics[GAP] for metrics in whole.metrics) < 1e-4
    for microbatch in whole.batches[1][1]:
        assert_same(microbatch.ref_logprobs, token_logprobs(start, microbatch).detach())

    resumed = fit(transformers_engine, module(), ckpt_path="step=1.ckpt")
    assert torch.equal(logits(resumed.module.model), trained)
    held = torch.load("step=2.ckpt", weights_only=True)["state_dict"]
    assert held and all("lora_" in name or "modules_to_save" in name for name in held)
    assert_same(logits(PolicyModule.load_from_checkpoint("step=2.ckpt", weights_only=True).model), trained)

    whole.module.save_pretrained("out")
    assert_same(logits(load("out")), trained)
    assert "quantization_config" not in Path("out/config.json").read_text()
    base = load(model_folder, **IN_4_BITS if "qlora" in kind else {})
    assert_same(logits(PeftModel.from_pretrained(base, "out/adapter")), trained)
    assert any(map(is_quantised, whole.module.parameters())) == ("qlora" in kind)


EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("qwen3_moe", all_linear(lora_dropout=0.1)),
        ("gpt_oss", all_linear(**EXPERTS)),
        ("nemotron_h", all_linear()),
        ("gpt2", LoraConfig(use_dora=True, fan_in_fan_out=True)),
        ("llama", all_linear(modules_to_save=["lm_head"])),
    ],
)
def test_gradients_are_pefts_own_and_the_export_and_the_reference_agree(kind, config):
    module = make_module(tiny.make_model(kind).eval(), peft_config=config)
    model = module.model.eval()
    tiny.perturb(model, 0.05)
    samples = tiny.make_samples(prompts=1, longest=6)
    expected = tiny.padded_gradient(model, samples)
    ready_adapter(model)
    autocast_experts(model)
    assert tiny.relative_error(tiny.packed_gradient(model, samples), expected) < 1e-4
    (microbatch,) = pack(samples, Sampling(1), 1.0, 4096)
    assert_same(reference_logprobs(model, microbatch), token_logprobs(tiny.make_model(kind).eval(), microbatch))
    module.save_pretrained("out")
    assert_same(load("out")(IDS).logits, model(input_ids=IDS).logits)
    assert (Export(model, tiny.CPU).adapter is not None) == (kind == "nemotron_h")  # the others are merged


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("cut", [0, 5, 12, 31, 72])
def test_parts_of_a_stack_merge_as_the_whole_does(transposed, cut):
    base = torch.randn(3, 4, 6)
    inputs, outputs = (4, 6) if transposed else (6, 4)
    lora = Lora(torch.randn(6, inputs), torch.randn(outputs, 6), 0.5, 2, transposed, 3, None)
    layout = Layout(torch.nn.Identity())
    whole = Shard.whole("experts", base, torch.float32)
    parts = [whole._replace(values=whole.values[:cut]), whole._replace(values=whole.values[cut:], start=cut)]
    joined = torch.cat([merged(part, [lora], layout, tiny.CPU).values for part in parts])
    assert_same(joined, merged(whole, [lora], layout, tiny.CPU).values)


def test_an_adapter_that_is_too_small_for_bf16_still_arrives_on_average():
    base = Shard.whole("weight", torch.ones(300, 300, dtype=torch.bfloat16), torch.bfloat16)
    layout = Layout(torch.nn.Identity())

    def added(shard, size):
        lora = Lora(torch.ones(1, 300), torch.ones(300, 1), size, 1, False, 1, None)
        return merged(shard, [lora], layout, tiny.CPU).values.bfloat16().double() - 1

    assert not added(base, 0.0).any()
    assert added(base, -5e-4).mean().item() == pytest.approx(-5e-4, rel=0.03)
    assert added(base, 1e-3).mean().item() == pytest.approx(1e-3, rel=0.03)  # an eighth of the step from 1 to the next
    assert torch.equal(
        added(base._replace(values=base.values[70_001:], start=70_001), 1e-3), added(base, 1e-3)[70_001:]
    )


def test_a_checkpoint_is_refused_on_another_base_or_adapter(transformers_engine, model_folder):
    run = fit(transformers_engine, PolicyModule(model_folder, peft_config=all_linear()), max_steps=1)
    run.trainer.save_checkpoint("a.ckpt")
    other = tiny.make_model()
    other.model.layers[1].mlp.up_proj.weight.data *= 1.1
    for message, options in {
        "other weights .* model.base_model.model.model.layers.1.mlp.up_proj": {"model": other},
        "quantised in the same way": {"model_init_kwargs": IN_4_BITS},
        "another model or `peft_config`": {"peft_config": LoraConfig(r=3, lora_alpha=12)},
    }.items():
        with pytest.raises(InputError, match=message):
            PolicyModule.load_from_checkpoint("a.ckpt", tokenizer=model_folder, **options)


def test_a_checkpoint_quantises_its_base_again_from_the_type_that_its_run_did(transformers_engine, model_folder):
    module = PolicyModule(model_folder, peft_config=all_linear(), model_init_kwargs=IN_4_BITS)
    fit(transformers_engine, module, max_steps=1, precision="bf16-mixed").trainer.save_checkpoint("a.ckpt")
    loaded = PolicyModule.load_from_checkpoint("a.ckpt", weights_only=True)
    assert torch.equal(logits(loaded.model), logits(module.model))


def test_a_checkpoint_holds_what_it_could_not_have_again(model_folder):
    whole = PolicyModule(model_folder, peft_config=all_linear(init_lora_weights="pissa"))
    assert len(whole.state_dict()) == len(whole.model.state_dict())
    partly = PolicyModule(model_folder, peft_config=all_linear())
    partly.model.get_base_model().model.norm.requires_grad_(True)
    state = partly.state_dict()
    assert [name for name in state if "lora_" not in name] == ["model.base_model.model.model.norm.weight"]
    state.popitem()
    with pytest.raises(RuntimeError, match="Missing key"):
        partly.load_state_dict(state)


def test_adapters_that_cannot_work_are_refused(model_folder):
    save_adapter(model_folder, "adapter")
    with pytest.raises(InputError, match="has an adapter already"):
        PolicyModule("adapter", peft_config=all_linear())
    weights = load_file("adapter/adapter_model.safetensors")
    save_file(
        {name.replace("layers", "blocks"): one for name, one in weights.items()}, "adapter/adapter_model.safetensors"
    )
    with pytest.raises(InputError, match="does not fit LlamaForCausalLM"):
        PolicyModule("adapter").state_dict()
    with pytest.raises(InputError, match="use_dora"):
        make_module(tiny.make_model("qwen3_moe"), peft_config=all_linear(use_dora=True))
    with pytest.raises(InputError, match="conv1d is not supported"):
        ready_adapter(get_peft_model(tiny.make_model("qwen3_5_text"), LoraConfig(r=96, target_modules=["conv1d"])))
