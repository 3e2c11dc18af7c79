"""No kernel without a backward pass reaches training."""

import pytest
import torch
from peft import LoraConfig
from transformers.models.llama import modeling_llama

from lightning_rollout import PolicyModule
from lightning_rollout.errors import InputError
from lightning_rollout.policy import prepare
from lightning_rollout.policy.gradient_flow import check_gradient_flow
from tests import tiny
from tests.runs import fit, make_module

library = torch.library.Library("rollout_tests", "DEF")
library.define("double(Tensor values) -> Tensor")
library.impl("double", lambda values: values.detach() * 2, "CPU")


def without_backward(module):
    module.forward = torch.no_grad()(module.forward)


@pytest.mark.parametrize("lora", [None, LoraConfig(target_modules="all-linear")], ids=["whole", "lora"])
@pytest.mark.parametrize(
    "name", ["model.layers.0.input_layernorm", "model.layers.1.mlp.act_fn", "model.layers.1", "model.norm"]
)
def test_a_module_without_a_backward_pass_is_named_before_the_first_step(transformers_engine, name, lora):
    model = tiny.make_model()
    without_backward(model.get_submodule(name))
    module = make_module(model, peft_config=lora, gradient_checkpointing=True)
    with pytest.raises(InputError, match=f"No gradient flows through {name} in"):
        fit(transformers_engine, module)
    assert module.global_step == 0


def test_a_function_without_a_backward_pass_is_found(transformers_engine, monkeypatch):
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", torch.no_grad()(modeling_llama.apply_rotary_pos_emb))
    with pytest.raises(InputError, match=r"back to model.layers.0.self_attn.k_proj"):
        fit(transformers_engine)


def test_an_operator_that_autograd_does_not_know_is_found(transformers_engine):
    model = tiny.make_model()
    model.model.layers[0].post_attention_layernorm.forward = torch.ops.rollout_tests.double
    with pytest.raises(InputError, match=r"through model.layers.0.post_attention_layernorm"):
        fit(transformers_engine, make_module(model))


def test_a_kernel_that_only_a_validation_swaps_in_is_found_before_any_validation(transformers_engine):
    def train(mode=True):
        if not mode:
            without_backward(model.model.norm)
        return type(model).train(model, mode)

    model = tiny.make_model()
    model.train = train
    with pytest.raises(InputError, match=r"through model.norm"):
        fit(transformers_engine, make_module(model), num_sanity_val_steps=0)


@pytest.mark.parametrize("kind", [*tiny.ARCHITECTURES, "opt", "mamba", "mixtral", "falcon", "gpt_neox", "olmo2"])
def test_a_sound_model_passes_and_is_left_as_it_was(kind):
    model = tiny.make_model(kind, **{"head_dim": ...} if kind == "falcon" else {})
    model.gradient_checkpointing_enable()
    layers = [module.gradient_checkpointing for module in model.modules() if "gradient_checkpointing" in vars(module)]
    check_gradient_flow(model, prepare.probe(model, tiny.CPU))
    assert torch.is_grad_enabled() and all(parameter.grad is None for parameter in model.parameters())
    assert layers == [
        vars(module)["gradient_checkpointing"] for module in model.modules() if "gradient_checkpointing" in vars(module)
    ]


def test_scores_that_only_rank_experts_need_no_gradient():
    model = tiny.make_model("ernie4_5_moe", moe_num_experts=4, moe_k=2, moe_intermediate_size=32)
    scores = []
    model.model.layers[1].mlp.gate.moe_statics.register_forward_hook(lambda *call: scores.append(call[-1]))
    check_gradient_flow(model, prepare.probe(model, tiny.CPU))
    assert scores[0].requires_grad


def test_asking_for_the_hubs_kernels_is_refused(model_folder):
    with pytest.raises(InputError, match="use_kernels"):
        PolicyModule(model_folder, model_init_kwargs={"use_kernels": True})
