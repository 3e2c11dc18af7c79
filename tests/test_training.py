"""The three pieces on a real Trainer."""

import asyncio
import copy
import csv
import re
from dataclasses import replace
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import (
    EarlyStopping,
    LambdaCallback,
    ModelCheckpoint,
    RichProgressBar,
    TQDMProgressBar,
    WeightAveraging,
)
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_rollout import PolicyModule, accumulate_gradients, make_algorithm, token_logprobs
from lightning_rollout.data.packing import Sample
from lightning_rollout.errors import InputError, LogprobGapError
from tests import tiny
from tests.runs import fit, make_module

GAP = "sampling/sampling_logp_difference/mean"


def plain_gradient(run):
    samples = [Sample(episode.turns, episode.advantage) for episode in run.episodes]
    return tiny.padded_gradient(tiny.make_model(), samples)


def test_reward_rises_and_every_batch_is_on_policy(engine):
    run = fit(
        engine, data={"val": tiny.make_rows(16)}, max_steps=16, num_sanity_val_steps=-1, check_val_every_n_epoch=5
    )
    assert run.trainer.callback_metrics["val/reward"] > run.rollout.initial_validation["val/reward"] + 0.4
    assert run.trainer.current_epoch > 3
    for (step, batch), metrics in zip(run.batches, run.metrics, strict=True):
        assert {turn.version for group in batch.groups for one in group.episodes for turn in one.turns} == {step}
        assert (metrics["weights/version"], metrics["weights/staleness"]) == (step, 0)
        assert metrics[GAP] < 1e-3


@pytest.mark.parametrize(
    ("prompts", "accumulation", "max_tokens"), [(6, 1, 4096), (6, 1, 20), (2, 3, 20), (4, 5, 4096)]
)
def test_any_split_of_the_same_samples_gives_the_plain_gradient(transformers_engine, prompts, accumulation, max_tokens):
    data = {"train": tiny.make_rows(6), "prompts_per_step": prompts, "max_tokens_per_microbatch": max_tokens}
    run = fit(
        transformers_engine,
        data=data,
        rollout={"max_completion_length": 40},
        accumulate_grad_batches=accumulation,
        max_steps=1,
    )
    assert len(run.episodes) == 24
    assert len({episode.num_tokens for episode in run.episodes}) > 3
    assert tiny.relative_error(run.gradients[0], plain_gradient(run)) < 1e-4


def test_a_later_step_holds_nothing_of_an_earlier_gradient(transformers_engine):
    run = fit(transformers_engine, make_module(learning_rate=0), {"max_tokens_per_microbatch": 20})
    del run.batches[0]
    assert tiny.relative_error(run.gradients[1], plain_gradient(run)) < 1e-4


def test_accumulation_syncs_once_for_each_update(transformers_engine, monkeypatch):
    versions, load = [], transformers_engine.load_weights
    monkeypatch.setattr(transformers_engine, "load_weights", lambda *args: (versions.append(args[1]), load(*args)))
    run = fit(transformers_engine, accumulate_grad_batches=2, max_steps=4)
    assert versions == [0, 1, 2, 3]
    assert [step for step, _ in run.batches] == [0, 0, 1, 2, 2, 3]  # an epoch's third batch is a step alone


def test_zero_advantage_samples_are_skipped_and_the_gradient_is_unchanged(transformers_engine):
    def on_even_rows(completion_ids, number):
        return [0.1] * len(number) if number[0] % 2 else tiny.low_tokens(completion_ids)

    run = fit(transformers_engine, data={"shuffle": False}, rollout={"reward_funcs": on_even_rows}, max_steps=1)
    trained = sum(len(microbatch.target_ids) for microbatch in run.batches[0][1])
    assert 0 < trained == sum(episode.num_tokens for episode in run.episodes if episode.advantage)
    assert run.metrics[0]["frac_reward_zero_std"] == 0.5
    assert tiny.relative_error(run.gradients[0], plain_gradient(run)) < 1e-4


def test_a_reward_that_never_varies_draws_a_warning_and_a_zero_gradient(transformers_engine):
    with pytest.warns(UserWarning, match="'lambda' has not varied"):
        run = fit(
            transformers_engine, rollout={"reward_funcs": lambda completions: [1] * len(completions)}, max_steps=4
        )
    assert not torch.stack(run.gradients).any()


def test_a_subclass_with_its_own_loss_gets_every_sample(transformers_engine):
    class WithLikelihood(PolicyModule):
        def loss(self, microbatch):
            return -token_logprobs(self.model, microbatch).sum()

    constant = {"reward_funcs": lambda completions: [1] * len(completions)}
    run = fit(transformers_engine, make_module(cls=WithLikelihood), rollout=constant, max_steps=1)
    assert sum(len(batch.target_ids) for batch in run.batches[0][1]) == sum(one.num_tokens for one in run.episodes)


@pytest.mark.parametrize("style", ["helper", "plain sum", "manual"])
def test_a_users_own_module_and_loss(transformers_engine, model_folder, style):
    class Reinforce(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = AutoModelForCausalLM.from_pretrained(model_folder)
            self.automatic_optimization = style != "manual"

        def loss(self, microbatch):
            return -(token_logprobs(self.model, microbatch) * microbatch.advantages * microbatch.loss_weights).sum()

        def training_step(self, batch):
            if style != "manual":
                return accumulate_gradients(self, batch, self.loss) if style == "helper" else sum(map(self.loss, batch))
            self.optimizers().zero_grad()
            for microbatch in batch:
                self.manual_backward(self.loss(microbatch))
            self.optimizers().step()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    run = fit(transformers_engine, Reinforce(), {"max_tokens_per_microbatch": 30})
    assert run.metrics[1][GAP] < 1e-3
    del run.batches[1]
    assert tiny.relative_error(run.gradients[0], plain_gradient(run)) < 1e-3


@pytest.mark.parametrize("constant_reward", [False, True])
def test_wrong_weights_stop_the_run_before_the_update(transformers_engine, monkeypatch, constant_reward):
    load, module = transformers_engine.load_weights, make_module()
    monkeypatch.setattr(transformers_engine, "load_weights", lambda _, version: load(tiny.make_model(seed=1), version))
    rollout = {"reward_funcs": lambda completions: [0] * len(completions)} if constant_reward else {}
    with pytest.raises(LogprobGapError, match="does not hold the trainer's weights"):
        fit(transformers_engine, module, rollout=rollout)
    torch.testing.assert_close(module.model.state_dict(), tiny.make_model().state_dict(), atol=0, rtol=0)


def test_rounding_at_a_low_temperature_is_no_gap_and_wrong_weights_are(transformers_engine, monkeypatch):
    def run():
        module = make_module(algorithm=make_algorithm("grpo", entropy_coef=0.01))  # which trains on every sample
        rollout = {"temperature": 0.01, "max_logprob_gap": 0.01}
        return fit(transformers_engine, module, rollout=rollout, precision="bf16-mixed", max_steps=1)

    load = transformers_engine.load_weights
    assert run().metrics[0][GAP] > 0.02
    monkeypatch.setattr(transformers_engine, "load_weights", lambda _, version: load(tiny.make_model(seed=1), version))
    with pytest.raises(LogprobGapError):
        run()


def test_layers_that_are_not_compiled_are_named(transformers_engine, monkeypatch):
    monkeypatch.setattr("lightning_rollout.policy.prepare.enable_trees", lambda *_: "asked")
    monkeypatch.setattr("lightning_rollout.policy.fusion.fuse_head", lambda *_: None)  # which takes long to compile
    with pytest.warns(UserWarning, match="compiles only the head"):
        fit(transformers_engine, make_module(compile_layers=True), max_steps=1)


def test_a_non_finite_engine_logprob_is_counted(transformers_engine, monkeypatch):
    async def first_is_nan(*args):
        completion = await generate(*args)
        return replace(completion, logprobs=[float("nan"), *completion.logprobs[1:]])

    generate = transformers_engine.generate
    monkeypatch.setattr(transformers_engine, "generate", first_is_nan)
    run = fit(transformers_engine, max_steps=1)
    assert run.metrics[0]["sampling/nonfinite_logprobs"] == sum(bool(episode.advantage) for episode in run.episodes)
    assert run.gradients[0].isfinite().all()


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
@pytest.mark.filterwarnings("ignore:The weights are in half precision")
def test_half_precision_leaves_what_must_be_fp32(transformers_engine, precision):
    model = tiny.make_model()
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    run = fit(transformers_engine, make_module(model), precision=precision, gradient_clip_val=1.0)
    (microbatch,) = run.batches[-1][1]
    assert {microbatch.advantages.dtype, microbatch.sampling_logprobs.dtype, microbatch.logprobs.dtype} == {
        torch.float32
    }
    assert torch.equal(model.model.rotary_emb.inv_freq, tiny.make_model().model.rotary_emb.inv_freq)
    assert model.dtype == (torch.float32 if precision == "bf16-mixed" else torch.bfloat16)
    assert run.metrics[-1][GAP] < 0.05


def test_fp16_loss_scaling_covers_every_microbatch(transformers_engine):
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256))
    run = fit(transformers_engine, data={"max_tokens_per_microbatch": 30}, plugins=plugin, max_steps=1)
    assert tiny.relative_error(run.gradients[0], plain_gradient(run)) < 0.02


def test_clipping_and_a_schedule_apply(transformers_engine):
    class Watch(L.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            seen.append((tiny.flat_gradient(module.model).norm().item(), trainer.optimizers[0].param_groups[0]["lr"]))

    seen, module = [], make_module(learning_rate=1e-3, lr_scheduler="linear", warmup_steps=2)
    fit(transformers_engine, module, callbacks=[Watch()], gradient_clip_val=0.01, max_steps=4)
    assert [norm for norm, _ in seen] == pytest.approx([0.01] * 4, rel=1e-3)
    assert [rate for _, rate in seen] == pytest.approx([5e-4, 1e-3, 5e-4, 0])


def test_a_loaded_model_trains_with_checkpointing_and_saves(transformers_engine, model_folder):
    module, calls = PolicyModule(model_folder, 1e-2, gradient_checkpointing=True), []
    module.model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    fit(transformers_engine, module, max_steps=1)
    assert calls.count(True) == 3  # the test of the gradient's flow, the pass, and its recomputation
    module.save_pretrained("saved")
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("saved").state_dict(), module.model.state_dict())
    assert AutoTokenizer.from_pretrained("saved").chat_template == tiny.TEMPLATE


def test_lora_reaches_the_engine(engine):
    module = make_module(learning_rate=0.03, peft_config=LoraConfig(target_modules="all-linear"))
    run = fit(engine, module, max_steps=3)
    assert run.metrics[-1][GAP] < 1e-3
    assert tiny.logprob_gap(tiny.make_model(), [episode.turns[0] for episode in run.episodes[-16:]]) > 0.25


def test_a_compiled_model_trains(transformers_engine):
    module = make_module(torch.compile(tiny.make_model(), backend="eager"))
    run = fit(transformers_engine, module, {"max_tokens_per_microbatch": 40}, max_steps=1)
    assert tiny.relative_error(run.gradients[0], plain_gradient(run)) < 1e-4


def test_compiled_layers_and_head_give_the_plain_gradient_for_any_number_of_tokens(transformers_engine):
    module = make_module(compile_layers=True, gradient_checkpointing=True)
    run = fit(transformers_engine, module, {"max_tokens_per_microbatch": 40}, max_steps=1)
    assert tiny.relative_error(run.gradients[0], plain_gradient(run)) < 1e-4
    copied = copy.deepcopy(module.model).model.layers[0]
    assert copied.forward.__self__ is copied


def test_samples_repeat_for_a_seed_and_differ_by_seed_step_prompt_and_sample(transformers_engine):
    def samples(seed):
        data = {"train": [{"prompt": "w1 w2"}] * 4}
        run = fit(transformers_engine, make_module(learning_rate=0), data, {"seed": seed})
        return [tuple(episode.token_ids) for episode in run.episodes]

    first = samples(1)
    assert samples(1) == first
    long_ones = [sample for sample in first + samples(2) if len(sample) > 3]
    assert len(set(long_ones)) == len(long_ones) > 40


def test_each_epoch_has_every_prompt_once_in_a_new_order(transformers_engine):
    rows = fit(transformers_engine, data={"train": tiny.make_rows(10)}, max_steps=-1, max_epochs=2).rows
    first, second = ([row for batch in epoch for row in batch] for epoch in (rows[:3], rows[3:]))
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("saved", ["during the run", "after the run"])
@pytest.mark.parametrize("stop", [1, 2, 3, 4])
def test_a_resumed_run_equals_an_unbroken_one(transformers_engine, stop, saved, accumulation, monkeypatch):
    def run(**options):
        data = {"val": tiny.make_rows(2)}
        return fit(transformers_engine, data=data, accumulate_grad_batches=accumulation, **options)

    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
    whole = run(max_steps=6, callbacks=[saver], enable_checkpointing=True)
    if saved == "after the run":
        run(max_steps=stop).trainer.save_checkpoint(f"step={stop}.ckpt")
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)
    resumed = run(max_steps=6, ckpt_path=f"step={stop}.ckpt", rollout={"seed": None})
    assert resumed.rows == [rows for rows, (step, _) in zip(whole.rows, whole.batches, strict=True) if step >= stop]
    torch.testing.assert_close(resumed.module.state_dict(), whole.module.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("moment", ["on_train_batch_start", "on_train_batch_end", "on_validation_end"])
@pytest.mark.parametrize("batches_done", [1, 4, 7])
def test_a_checkpoint_from_within_an_update_redoes_its_batches(transformers_engine, moment, batches_done):
    def save(trainer, *_):
        if trainer.fit_loop.epoch_loop.batch_progress.total.processed == batches_done:
            trainer.save_checkpoint("within.ckpt")

    def run(**options):
        data = {"train": tiny.make_rows(20), "val": tiny.make_rows(2)}
        return fit(
            transformers_engine, data=data, accumulate_grad_batches=3, max_steps=4, val_check_interval=1, **options
        )

    whole = run(callbacks=[LambdaCallback(**{moment: save})])
    resumed = run(ckpt_path="within.ckpt")
    assert resumed.rows == whole.rows[{1: 0, 4: 3, 7: 5}[batches_done] :]
    torch.testing.assert_close(resumed.module.state_dict(), whole.module.state_dict(), atol=0, rtol=0)


def test_fast_dev_run(transformers_engine):
    run = fit(transformers_engine, data={"val": tiny.make_rows(9)}, fast_dev_run=True)
    assert {"reward", "val/reward"} <= run.trainer.callback_metrics.keys()


def test_validation_has_its_own_sampling_and_drives_checkpoints_and_early_stopping(transformers_engine):
    rollout = {"val_num_generations": 4, "val_temperature": 0.5, "val_max_completion_length": 3, "pass_reward": 0.3}
    callbacks = [ModelCheckpoint(monitor="val/reward", mode="max"), EarlyStopping("val/reward", 2, 1, mode="max")]
    options = {"logger": CSVLogger("."), "log_every_n_steps": 1, "val_check_interval": 1, "enable_checkpointing": True}
    options["check_val_every_n_epoch"] = None
    run = fit(transformers_engine, data={"val": 0.34}, rollout=rollout, callbacks=callbacks, max_steps=9, **options)
    metrics = run.trainer.callback_metrics
    assert run.trainer.global_step == 2
    assert Path(callbacks[0].best_model_path).exists()
    assert metrics["val/completions/max_length"] == 3
    assert 0 < metrics["val/pass@1"] < metrics["val/pass@2"] <= metrics["val/pass@4"]
    first, second, *_ = csv.DictReader(Path(run.trainer.log_dir, "metrics.csv").read_text().splitlines())
    assert (first["step"], float(first["val/reward"])) == ("0", run.rollout.initial_validation["val/reward"])
    promised = (
        "reward reward_std rewards/low_tokens/mean frac_reward_zero_std completions/mean_length entropy "
        "completions/clipped_ratio time/wake time/sync time/generate time/reward time/sleep time/train time/step"
    )
    assert all(second[name] for name in promised.split())


def test_validate_runs_by_itself_and_obeys_the_batch_limit(transformers_engine):
    def remember(completions, number):
        seen.append(number[0])
        return [0.5]

    seen = []
    run = fit(
        transformers_engine,
        data={"val": tiny.make_rows(11)},
        rollout={"reward_funcs": remember},
        max_steps=0,
        limit_val_batches=2,
    )
    seen.clear()
    (metrics,) = run.trainer.validate(run.module, datamodule=run.data, verbose=False)
    assert metrics["val/reward"] == 0.5
    assert sorted(seen) == list(range(8))


def test_validation_between_accumulated_batches_keeps_the_gradient(transformers_engine):
    run = fit(
        transformers_engine,
        data={"val": tiny.make_rows(2)},
        accumulate_grad_batches=3,
        val_check_interval=1,
        max_steps=1,
    )
    assert tiny.relative_error(run.gradients[0], plain_gradient(run)) < 1e-4


@pytest.mark.parametrize("bar", [TQDMProgressBar, RichProgressBar])
def test_the_progress_bar_shows_generation_and_reward(transformers_engine, capsys, monkeypatch, bar):
    bars = [bar(console_kwargs={"force_terminal": True, "width": 200}) if bar is RichProgressBar else bar()]
    generate, delays = transformers_engine.generate, iter([0.3, 1.0])

    async def two_stragglers(*args):
        await asyncio.sleep(next(delays, 0))
        return await generate(*args)

    monkeypatch.setattr(transformers_engine, "generate", two_stragglers)
    fit(transformers_engine, callbacks=bars, enable_progress_bar=True)
    shown = "".join(capsys.readouterr())
    assert re.search(r"Generating.*1[45]/16", shown)
    assert "reward" in shown


def test_fit_works_under_a_running_event_loop_as_in_a_notebook(transformers_engine):
    async def cell():
        return fit(transformers_engine)

    assert asyncio.run(cell()).trainer.global_step == 2


@pytest.mark.parametrize(("offload", "away"), [(None, []), ("optimizer", ["state"]), ("all", ["state", "weights"])])
def test_offloaded_tensors_have_no_memory_while_the_engine_is_awake_and_return_after_an_error(
    transformers_engine, offload, away
):
    def look(completion_ids, trainer_state):
        if trainer_state.global_step:
            tensors = {"state": module.trainer.optimizers[0].state[weight]["exp_avg"], "weights": weight}
            return [name for name, tensor in tensors.items() if not tensor.untyped_storage().nbytes()]  # no scores
        return tiny.low_tokens(completion_ids)

    module = make_module()
    weight = module.model.lm_head.weight
    with pytest.raises(RuntimeError) as raised:
        fit(transformers_engine, module, rollout={"reward_funcs": look, "offload": offload})
    assert f"not {away}." in str(raised.value)
    assert torch.equal(weight, fit(transformers_engine, max_steps=1).module.model.lm_head.weight)


def test_a_quantised_model_is_refused(transformers_engine):
    with pytest.raises(InputError, match="quantised"):
        fit(transformers_engine, make_module(tiny.make_model(quantization_config={"quant_method": "fp8"})))


def test_weight_averaging_reaches_validation(transformers_engine, model_folder):
    def validation_samples(*callbacks):
        def note(completion_ids):
            seen.append(completion_ids)
            return tiny.low_tokens(completion_ids)

        seen, data = [], {"val": tiny.make_rows(1)}
        rollout = {"reward_funcs": note, "val_temperature": 1.0, "val_num_generations": 16}
        fit(transformers_engine, PolicyModule(model_folder, 3e-3), data, rollout, callbacks, max_steps=3)
        return seen

    plain, averaged = validation_samples(), validation_samples(WeightAveraging())
    assert plain[:-1] == averaged[:-1]
    assert plain[-1] != averaged[-1]
