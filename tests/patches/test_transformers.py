"""What patches/transformers.py assumes."""

import copy
import pickle
import sys
import threading

import pytest
import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoModelForCausalLM

from lightning_rollout.patches import transformers as patches
from tests import tiny


def test_implementations_are_read_and_forgotten():
    model = tiny.make_model("qwen3_moe")
    model.set_attn_implementation("eager")
    model.set_experts_implementation("eager")
    assert (patches.attention_implementation(model), patches.experts_implementation(model)) == ("eager", "eager")
    config = copy.deepcopy(model.config)
    patches.forget_implementations(config)
    rebuilt = patches.model_from_config(type(model), config)
    assert patches.attention_implementation(rebuilt) == "sdpa"
    assert patches.experts_implementation(rebuilt) in ("auto", "grouped_mm")


def test_a_model_from_a_config_takes_the_options():
    model = tiny.make_model()
    built = patches.model_from_config(type(model), model.config, dtype=torch.bfloat16, attn_implementation="eager")
    assert (type(built), built.dtype, patches.attention_implementation(built)) == (type(model), torch.bfloat16, "eager")


@pytest.mark.parametrize("one_at_a_time", [True, False])
def test_loaded_weights_are_marked_and_can_be_read_without_threads(model_folder, monkeypatch, one_at_a_time):
    def note(module, name, parameter):
        assert patches.was_loaded(parameter) == (not parameter.is_meta)
        if patches.was_loaded(parameter):
            new_threads.append(set(threading.enumerate()) - before)

    if one_at_a_time:
        for name, value in patches.READ_ONE_AT_A_TIME.items():
            monkeypatch.setenv(name, value)
    new_threads = []
    before = set(threading.enumerate())
    with register_module_parameter_registration_hook(note):
        AutoModelForCausalLM.from_pretrained(model_folder)
    readers = [thread for threads in new_threads for thread in threads if "ThreadPool" in thread.name]
    assert new_threads and bool(readers) != one_at_a_time


@pytest.mark.parametrize("checkpointed", [True, False])
def test_a_replaced_forward_runs_inside_checkpointing_and_on_a_copys_own_layer(checkpointed):
    def around(plain, layer, *args, **kwargs):
        calls.append(layer)
        return plain(layer, *args, **kwargs)

    def forward(layer, *args, **kwargs):
        return patches.forward_through(around, layer, *args, **kwargs)

    def gradient(model):
        model(torch.tensor([[5, 6, 7]]), use_cache=False).logits.square().sum().backward()
        return tiny.flat_gradient(model)

    calls = []
    original = tiny.make_model().train()
    layer = original.model.layers[0]
    assert not patches.has_replaced_forward(layer)
    patches.replace_forward(layer, forward)
    assert patches.has_replaced_forward(layer)
    model = copy.deepcopy(original)
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    torch.testing.assert_close(gradient(model), gradient(tiny.make_model()))
    assert calls == [model.model.layers[0]] * (2 if checkpointed else 1)


@pytest.mark.parametrize("replaced_before", [False, True])
def test_for_a_while_a_layer_has_another_forward_that_is_not_checkpointed(replaced_before):
    def counted(*args, **kwargs):
        calls.append(1)
        return plain(*args, **kwargs)

    model = tiny.make_model().train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    layer = model.model.layers[0]
    if replaced_before:
        patches.replace_forward(layer, forward)
    plain, calls = layer.forward, []
    layer.self_attn.register_forward_pre_hook(lambda *_: calls.append(2))
    with patches.not_checkpointed(layer), patches.forward_replaced(layer, counted):
        model(torch.tensor([[5, 6, 7]]), use_cache=False).logits.sum().backward()
    assert calls == [1, 2]
    assert layer.gradient_checkpointing and layer.forward == plain


def test_eager_attention_is_the_one_that_applies_sinks():
    attention = tiny.make_model("gpt_oss").model.layers[0].self_attn
    torch.nn.init.zeros_(attention.sinks)
    zeros = torch.zeros(1, 1, 1, 32)
    output, _ = patches.eager_attention(attention)(attention, zeros.repeat(1, 2, 1, 1), zeros, zeros + 1, None, 1.0)
    assert (output == 0.5).all()


def forward(layer, *args, **kwargs):
    return type(layer).forward(layer, *args, **kwargs)


def test_a_replaced_forward_is_undone_by_restoring_and_by_pickling():
    layer = tiny.make_model().model.layers[0]
    patches.replace_forward(layer, forward)
    assert not patches.has_replaced_forward(pickle.loads(pickle.dumps(layer)))
    patches.restore_forward(layer, print)
    assert patches.has_replaced_forward(layer)
    patches.restore_forward(layer, forward)
    assert not patches.has_replaced_forward(layer)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("lfm2", patches.CONVOLUTION),
        ("qwen3_5_text", patches.GATED_DELTA_RULE),
        ("nemotron_h", patches.MAMBA2_SCAN),
        ("nemotron_h", patches.FUSED_MAMBA2),
    ],
)
def test_a_layer_looks_its_function_up_in_its_file(kind, name, monkeypatch):
    def around(function, *args, **kwargs):
        results.append(function(*args, **kwargs))
        return results[-1]

    results = []
    model = tiny.make_model(kind).train()
    layer = model.get_decoder().layers[0]
    assert patches.has_function(layer, name) and not patches.has_function(tiny.make_model(), name)
    file = sys.modules[type(layer).__module__]
    installed = getattr(file, name)
    monkeypatch.setattr(file, name, getattr(installed, "intercepted", installed))  # undone after the test
    for _ in range(2):
        patches.intercept_function(layer, name, around)
    model(torch.tensor([[5, 6, 7]]), use_cache=False)
    assert [result is None for result in results] == [name == patches.FUSED_MAMBA2]


def test_conversions_lead_from_a_checkpoints_keys_to_the_weights_and_back():
    model = tiny.make_model("mixtral", num_local_experts=2)
    assert len(patches.default_conversions(model)) == 3
    key = "model.layers.0.block_sparse_moe.experts.1.w2.weight"
    name = "model.layers.0.mlp.experts.down_proj"
    names, matched = patches.names_in_memory(model, [key, "mtp.weight"])
    assert names == {key: name} and len(matched) == 2
    assert patches.names_in_memory(model, [])[1] == []
    assert patches.converted_together(matched, [name, "lm_head.weight"]) == [[name]]
    weight = model.get_parameter(name)
    assert torch.equal(patches.undo_conversions(model, matched, {name: weight})[key], weight[1])
