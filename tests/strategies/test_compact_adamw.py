"""`optimizer="adamw_8bit"`. Its runs on two ranks are in test_strategies.py."""

import sys
from pathlib import Path

import lightning as L
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import Parameter

from lightning_rollout import PolicyModule, make_algorithm
from lightning_rollout.errors import InputError
from lightning_rollout.strategies import compact_adamw
from lightning_rollout.strategies.compact_adamw import CompactAdamW, full_weight
from lightning_rollout.strategies.host import optimizer_bytes_to_come
from lightning_rollout.strategies.offload import optimizer_tensors
from lightning_rollout.train import assemble
from lightning_rollout.training.optimizers import require_compact_support, state_bytes
from tests import tiny
from tests.runs import fit, make_module
from tests.support.configs import settings_of
from tests.support.small_steps import movement
from tests.support.strategies import GAP, lora, make_strategy

pytestmark = pytest.mark.filterwarnings("error:The weights are in half precision")


def compact(model=None, **options):
    return make_module(model, optimizer="adamw_8bit", **options)


def stepped(make_optimizer, start, gradients):
    weight = Parameter(start.clone())
    optimizer = make_optimizer([weight], lr=1e-6, weight_decay=0.1)
    for gradient in gradients:
        weight.grad = gradient.to(weight.dtype)
        optimizer.step()
    return full_weight(weight.detach(), optimizer.state[weight].get("remainder"))


def draw(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape))).bfloat16()


def test_a_hundred_steps_at_1e_6_move_the_weights_as_fp32_does():
    expected, expected_in_bf16 = movement(torch.optim.AdamW, torch.float32)
    moved, in_bf16 = movement(CompactAdamW, torch.bfloat16)
    plain, _ = movement(torch.optim.AdamW, torch.bfloat16)
    assert tiny.relative_error(moved, expected) < 0.05
    assert in_bf16.norm() / expected_in_bf16.norm() == pytest.approx(1, abs=0.03)  # what an engine gets
    assert tiny.relative_error(plain, expected) > 0.9


@pytest.mark.parametrize("shape", [(), (130,), (5, 128), (3, 4, 32), (7, 33)])
def test_a_bf16_weight_with_its_remainder_is_an_fp32_weight(shape, monkeypatch):
    start = draw(*shape) / 50
    gradients = draw(30, *shape) + 1
    in_fp32 = stepped(CompactAdamW, start.float(), gradients)
    monkeypatch.setitem(compact_adamw._AT_A_TIME, "cpu", 64)
    torch.testing.assert_close(stepped(CompactAdamW, start, gradients), in_fp32, atol=0, rtol=1e-6)
    expected = stepped(torch.optim.AdamW, start.float(), gradients)
    assert tiny.relative_error(in_fp32 - start, expected - start) < 0.03


def test_gradients_of_very_different_sizes_can_share_a_block():
    scales = torch.logspace(-8, 0, 64)
    scales[::8] = 0
    start = torch.zeros(16, 64)
    gradients = draw(100, 16, 64) * scales
    moved = stepped(CompactAdamW, start, gradients)
    expected = stepped(torch.optim.AdamW, start, gradients)
    assert (moved.norm(dim=0) < 1.5 * expected.norm(dim=0).max()).all()
    assert not moved[:, ::8].any()
    assert tiny.relative_error(moved[:, scales > 1e-3], expected[:, scales > 1e-3]) < 0.15


def test_a_weight_that_is_set_to_zero_stays_finite():
    weight = Parameter(draw(2, 64))
    weight.grad = draw(2, 64)
    optimizer = CompactAdamW([weight], lr=1e-6)
    optimizer.step()
    weight.data.zero_()
    optimizer.step()
    assert weight.abs().max() < 2e-6


def test_a_run_takes_half_the_memory_and_the_engine_and_the_export_follow(transformers_engine, model_folder):
    run = fit(transformers_engine, compact(model_folder), max_steps=3, precision="bf16-mixed")
    parameters = list(run.module.parameters())
    state = sum(tensor.nbytes for tensor in optimizer_tensors(run.trainer))
    assert state == sum(state_bytes(run.module, one.shape, one.dtype) for one in parameters)
    assert (state + sum(2 * one.nbytes for one in parameters)) / run.module.model.num_parameters() < 8.2
    run.trainer.optimizers[0].state.clear()
    assert optimizer_bytes_to_come(run.trainer) == state
    assert max(metrics[GAP] for metrics in run.metrics) < 0.02
    run.module.save_pretrained("trained")
    trained = dict(run.module.model.named_parameters())
    torch.testing.assert_close(load_file("trained/model.safetensors"), trained, atol=0, rtol=0)
    assert not torch.equal(run.module.model.lm_head.weight, tiny.make_model().lm_head.weight.bfloat16())


def test_ppo_with_a_reference_a_schedule_and_offload_resumes_exactly(transformers_engine):
    def train(**options):
        ppo = make_algorithm("ppo", num_minibatches=2, beta=0.1)
        module = compact(algorithm=ppo, critic_learning_rate=1e-2, warmup_steps=4, weight_decay=0.1)
        return fit(transformers_engine, module, **{"precision": "bf16-mixed", "gradient_clip_val": 0.5} | options)

    train().trainer.save_checkpoint("a.ckpt")
    resumed = train(max_steps=4, ckpt_path="a.ckpt", rollout={"offload": "all"})
    unbroken = train(max_steps=4)
    ends = [(run.module.state_dict(), run.trainer.optimizers[0].state_dict()["state"]) for run in (resumed, unbroken)]
    torch.testing.assert_close(*ends, atol=0, rtol=0)
    assert [group["lr"] for group in resumed.trainer.optimizers[0].param_groups] == [3e-3, 1e-2]
    assert resumed.module.critic.get_output_embeddings().weight.any()  # which starts at zero
    assert {parameter.dtype for parameter in resumed.module.parameters()} == {torch.bfloat16}
    assert torch.load("a.ckpt")["hyper_parameters"]["optimizer"] == "adamw_8bit"
    with pytest.raises(InputError, match="resume in the checkpoint's `precision`"):
        train(max_steps=4, ckpt_path="a.ckpt", precision="32-true")
    with pytest.raises(InputError, match=r"CompactAdamW.*cannot go on as.*AdamW"):
        fit(transformers_engine, make_module(algorithm="ppo"), ckpt_path="a.ckpt")


@pytest.mark.parametrize("precision, peft_config", [("32-true", None), ("bf16-mixed", lora())])
def test_an_adapter_and_a_run_in_fp32_keep_fp32_weights(transformers_engine, precision, peft_config):
    module = compact(tiny.make_model().bfloat16(), peft_config=peft_config)
    fit(transformers_engine, module, max_steps=1, precision=precision)
    assert {parameter.dtype for parameter in module.parameters() if parameter.requires_grad} == {torch.float32}


def test_a_subclass_that_steps_the_bf16_weights_itself_is_warned(transformers_engine):
    class Own(PolicyModule):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    with pytest.warns(UserWarning, match="half precision"):
        fit(transformers_engine, compact(cls=Own), max_steps=1, precision="bf16-mixed")


def test_the_command_reads_the_weights_in_bf16(model_folder):
    own = ["model.optimizer=adamw_8bit", "experiment=last_word", f"model.name={model_folder}"]
    module = assemble(settings_of(*own), Path())[1]
    module.trainer = L.Trainer(accelerator="cpu", precision="bf16-mixed", logger=False)
    assert module.model.dtype == torch.bfloat16
    assert isinstance(module.configure_optimizers()["optimizer"], CompactAdamW)


@pytest.mark.parametrize("strategy", ["fsdp", "zero2"])
def test_a_strategy_that_flattens_the_weights_is_refused(strategy):
    trainer = L.Trainer(accelerator="cpu", strategy=make_strategy(strategy, tiny.CPU), logger=False)
    with pytest.raises(InputError, match="flattens"):
        require_compact_support(trainer, compact())


def test_fp16_weights_are_refused(transformers_engine):
    with pytest.raises(InputError, match="cannot train in '16-true'"):
        fit(transformers_engine, compact(), precision="16-true")


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(InputError, match="Install the `adamw-8bit` extra"):
        compact()
