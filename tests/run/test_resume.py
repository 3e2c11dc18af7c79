"""What a checkpoint records, and what a resumed run makes of a change."""

import logging
from contextlib import closing
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from peft import LoraConfig, get_peft_model
from torch.optim.lr_scheduler import CosineAnnealingLR
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_rollout import (
    ExportModel,
    PolicyModule,
    SaveEpisodes,
    Supervised,
    TransformersEngine,
    make_algorithm,
    token_logprobs,
)
from lightning_rollout.errors import InputError
from tests import tiny
from tests.runs import fit, make_module
from tests.support.paths import FORMATS
from tests.support.samplers import Curriculum

WITH_KL = make_algorithm("grpo", beta=0.1)


@pytest.fixture
def said(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lightning.pytorch"), "handlers", [caplog.handler])
    caplog.set_level(logging.INFO, "lightning.pytorch")
    return lambda: caplog.text


def saved(engine, *args, **options):
    """Leaves `step=<n>.ckpt` for each step."""
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
    return fit(engine, *args, callbacks=[saver], enable_checkpointing=True, **options)


def flat(rows):
    return [row for batch in rows for row in batch]


def smallest_model():
    return tiny.make_model(seed=1, hidden_size=8, intermediate_size=8, head_dim=4, num_hidden_layers=1)


class StateAtStart(L.Callback):
    def on_train_start(self, trainer, module):
        self.weights = {name: tensor.clone() for name, tensor in module.state_dict().items()}


def test_formats_1_to_3_resume_and_a_later_one_is_refused(transformers_engine):
    def resume_with(state):
        checkpoint["callbacks"]["RolloutCallback"] = state
        torch.save(checkpoint, "a.ckpt")
        return fit(transformers_engine, ckpt_path="a.ckpt").module.state_dict()

    fit(transformers_engine, max_steps=1).trainer.save_checkpoint("a.ckpt")
    checkpoint, format_1 = torch.load("a.ckpt", weights_only=True), {"format": 1, "seed": 0, "initial_validation": {}}
    assert checkpoint["callbacks"]["RolloutCallback"]["format"] == 7
    format_2 = format_1 | {"format": 2, "kl_coef": None, "unfinished": []}
    unbroken = fit(transformers_engine).module.state_dict()
    for earlier in (format_1, format_2, format_2 | {"format": 3, "endpoint": None, "window": None}):
        torch.testing.assert_close(resume_with(earlier), unbroken, atol=0, rtol=0)
    with pytest.raises(InputError, match="format 8"):
        resume_with(format_1 | {"format": 8})


def test_the_files_of_each_format_open_whole(said):
    def resume(version, steps, data=None, **options):
        file, start = FORMATS / f"checkpoint-{version}.ckpt", StateAtStart()
        module = make_module(smallest_model(), **options)
        run = fit(engine, module, data, ckpt_path=file, callbacks=[start], max_steps=steps)
        torch.testing.assert_close(start.weights, torch.load(file, weights_only=True)["state_dict"], atol=0, rtol=0)
        assert {int(state["step"]) for state in run.trainer.optimizers[0].state.values()} == {steps}
        return run

    with closing(TransformersEngine()) as engine:
        engine.start(smallest_model(), 64)
        assert [step for step, _ in resume(3, 3).batches] == [2]
        algorithm = make_algorithm("grpo", num_iterations=2, beta=0.1, kl_target=0.01, kl_horizon=16)
        for version in (4, 5):  # from between the two updates of the second rollout
            run = resume(version, 6, algorithm=algorithm, learning_rate=1e-3)
            assert run.rows == [[], [6, 10, 8, 1], [6, 10, 8, 1]] and "val/reward" in run.rollout.initial_validation
            assert [metrics["kl_coef"] for metrics in run.metrics] == pytest.approx([0.08, 0.064, 0.064])
            assert run.trainer.optimizers[0].param_groups[0]["lr"] == 1e-3
        # From the same place, with a sampler that is ahead of the run and a supervised row.
        stored = torch.load(FORMATS / "checkpoint-6.ckpt", weights_only=True)["callbacks"]["RolloutCallback"]["sampler"]
        data = {"sampler": Curriculum(), "supervised": Supervised([{"prompt": "w1", "completion": " w2"}], 1)}
        run = resume(6, 5, data, algorithm=make_algorithm("grpo", num_iterations=2))
        assert run.rows[0] == [] and run.metrics[0]["supervised/loss"] > 0
        assert stored["under_way"] and run.rows[1][: len(stored["under_way"])] == list(stored["under_way"].values())
        assert data["sampler"].observed[:8] == stored["state"]["observed"]
        assert [step for step, _ in resume(7, 2, peft_config=LoraConfig(r=1)).batches] == [1]  # only an adapter
    assert "differ" not in said()


def test_an_earlier_checkpoint_of_an_adapter_opens_with_its_base(transformers_engine):
    run = fit(transformers_engine, make_module(peft_config=LoraConfig()), max_steps=1)
    run.trainer.save_checkpoint("a.ckpt")
    checkpoint = torch.load("a.ckpt", weights_only=True)
    del checkpoint["frozen_base"]
    checkpoint["state_dict"] = run.module.model.state_dict(prefix="model.")
    checkpoint["callbacks"]["RolloutCallback"]["format"] = 6
    torch.save(checkpoint, "a.ckpt")
    loaded = PolicyModule.load_from_checkpoint("a.ckpt", model=tiny.make_model(seed=1), tokenizer=run.module.tokenizer)
    torch.testing.assert_close(loaded.model.state_dict(), run.module.model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("schedule", ["constant", "linear", lambda optimizer: CosineAnnealingLR(optimizer, 8)])
def test_a_new_learning_rate_and_decay_take_effect_at_once(transformers_engine, said, schedule):
    def rates(**options):
        def note(trainer, *_):
            group = trainer.optimizers[0].param_groups[0]
            seen.extend([group["lr"], group["weight_decay"]])

        seen, module = [], make_module(learning_rate=1e-4, weight_decay=0.5, lr_scheduler=schedule)
        fit(transformers_engine, module, callbacks=[LambdaCallback(on_train_batch_start=note)], max_steps=3, **options)
        return seen

    saved(transformers_engine, make_module(lr_scheduler=schedule), max_steps=1)
    assert rates(ckpt_path="step=1.ckpt") == pytest.approx(rates()[2:])
    assert "model.learning_rate was 0.003 in the checkpoint, and is now 0.0001." in said()


def test_a_new_patience_takes_effect(transformers_engine):
    fit(transformers_engine, callbacks=[EarlyStopping("reward", patience=1)]).trainer.save_checkpoint("a.ckpt")
    fit(transformers_engine, callbacks=[stopper := EarlyStopping("reward", patience=9)], ckpt_path="a.ckpt")
    assert stopper.patience == 9


def test_a_new_seed_samples_anew_and_finishes_the_epoch(transformers_engine, said):
    whole = saved(transformers_engine, max_steps=5)
    resumed = fit(transformers_engine, rollout={"seed": 1}, ckpt_path="step=1.ckpt", max_steps=5)
    assert resumed.rows[:2] == whole.rows[1:3] and resumed.rows[2:] != whole.rows[3:]
    assert [one.token_ids for one in resumed.episodes[:16]] != [one.token_ids for one in whole.episodes[16:32]]
    assert "seed was 0 in the checkpoint, and is now 1." in said()


@pytest.mark.parametrize(
    ("before", "after", "stop"),
    [
        ({}, {"size": 3}, 1),
        ({}, {"size": 7}, 2),
        ({}, {"size": 5}, 3),
        ({}, {"num_iterations": 2}, 1),
        ({"num_iterations": 2}, {}, 3),
        ({"num_iterations": 2}, {}, 5),
        ({"size": 2}, {"size": 2, "accumulation": 2}, 2),
    ],
)
def test_other_sizes_go_on_with_the_next_unseen_row(transformers_engine, before, after, stop):
    def arguments(size=4, accumulation=1, **changes):
        module = make_module(algorithm=make_algorithm("grpo", **changes))
        data = {"prompts_per_step": size, "shuffle": False}
        return {"module": module, "data": data, "accumulate_grad_batches": accumulation, "max_steps": -1}

    def new_rows(run):
        return [group.prompt.index for _, batch in run.batches if not batch.repeated for group in batch.groups]

    seen = new_rows(saved(transformers_engine, **arguments(**before) | {"max_steps": stop}))
    resumed = saved(transformers_engine, ckpt_path=f"step={stop}.ckpt", max_epochs=2, **arguments(**after))
    assert seen + new_rows(resumed) == [*range(12)] * 2
    again = fit(transformers_engine, ckpt_path=f"step={stop + 1}.ckpt", max_epochs=2, **arguments(**after))
    torch.testing.assert_close(again.module.state_dict(), resumed.module.state_dict(), atol=0, rtol=0)


def test_prompts_that_were_under_way_are_trained_on_without_staleness_too(transformers_engine):
    data = {"train": tiny.make_rows(40), "shuffle": False}
    first = saved(transformers_engine, None, data, {"max_staleness": 2}, max_steps=1)
    rows = flat(first.rows + fit(transformers_engine, None, data, ckpt_path="step=1.ckpt", max_steps=3).rows)
    assert sorted(rows) == list(range(12))


def test_new_data_begins_at_its_start_and_new_answers_do_not(transformers_engine, said):
    def rows_after(train):
        data = {"train": train, "shuffle": False}
        return flat(fit(transformers_engine, data=data, ckpt_path="step=2.ckpt", max_steps=-1, max_epochs=1).rows)

    saved(transformers_engine, data={"shuffle": False})
    assert rows_after([row | {"answer": "w2"} for row in tiny.make_rows(12)]) == [8, 9, 10, 11]
    assert "begin at their start" not in said()
    assert rows_after(tiny.make_rows(20)[14:]) == list(range(6))
    assert "begin at their start" in said()


def test_another_model_tokenizer_or_adapter_scale_is_refused(transformers_engine):
    saved(transformers_engine, make_module(peft_config=LoraConfig()), max_steps=1)
    for message, options in {
        "other weights": {"model": tiny.make_model(seed=1)},
        "another tokenizer": {"tokenizer": tiny.make_tokenizer(tiny.WORDS[::-1])},
        "lora_alpha": {"peft_config": LoraConfig(lora_alpha=64)},
    }.items():
        with pytest.raises(InputError, match=message):
            fit(transformers_engine, make_module(**{"peft_config": LoraConfig()} | options), ckpt_path="step=1.ckpt")


@pytest.mark.parametrize("kind", ["loaded", "random"])
def test_the_reference_is_the_policy_at_step_0_with_its_adapter(transformers_engine, model_folder, kind):
    def module():
        config = LoraConfig(init_lora_weights=False)
        if kind == "loaded":
            return make_module(get_peft_model(tiny.make_model(), config), algorithm=WITH_KL)
        torch.manual_seed(0)
        made = PolicyModule(model_folder, 3e-3, WITH_KL, config)
        assert made.model
        return made

    whole = saved(transformers_engine, module())
    assert whole.metrics[0]["kl"] == pytest.approx(0, abs=1e-8) and whole.metrics[1]["kl"] > 1e-5
    resumed = fit(transformers_engine, module(), ckpt_path="step=1.ckpt")
    assert resumed.metrics[0]["kl"] == pytest.approx(whole.metrics[1]["kl"])


@pytest.mark.parametrize("adapter", [False, True])
def test_a_module_loads_from_its_checkpoint_and_resumes_or_begins_a_run(transformers_engine, model_folder, adapter):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(model_folder), AutoTokenizer.from_pretrained(model_folder)
    config = LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM") if adapter else None
    run = saved(transformers_engine, PolicyModule(model, 0.01, WITH_KL, config, tokenizer=tokenizer), max_steps=2)
    loaded = PolicyModule.load_from_checkpoint("step=2.ckpt", weights_only=True)
    torch.testing.assert_close(loaded.state_dict(), run.module.state_dict(), atol=0, rtol=0)
    assert (loaded.algorithm, loaded.learning_rate) == (WITH_KL, 0.01)
    (batch,) = fit(transformers_engine, loaded, ckpt_path="step=2.ckpt", max_steps=3).batches[0][1]
    torch.testing.assert_close(batch.ref_logprobs, token_logprobs(tiny.make_model(), batch).detach(), atol=1e-4, rtol=0)
    assert fit(transformers_engine, loaded, max_steps=1).metrics[0]["kl"] == pytest.approx(0, abs=1e-8)


def test_what_a_checkpoint_cannot_hold_is_asked_for(transformers_engine, model_folder):
    algorithm, tokenizer = make_algorithm("grpo", advantage=list), tiny.make_tokenizer(template="{{ messages }}")
    saved(transformers_engine, make_module(algorithm=algorithm, tokenizer=tokenizer), max_steps=1)
    with pytest.raises(InputError, match=r"cannot hold the \['model', 'algorithm'\]"):
        PolicyModule.load_from_checkpoint("step=1.ckpt")
    with pytest.raises(InputError, match="tokenizer differs"):
        PolicyModule.load_from_checkpoint("step=1.ckpt", model=model_folder, algorithm=algorithm)


def test_loggers_get_the_settings_and_nothing_gets_a_key(transformers_engine, model_folder):
    module = PolicyModule(model_folder, model_init_kwargs={"token": "key-5f0c9a1e", "dtype": torch.float32})
    run = saved(transformers_engine, module, logger=CSVLogger("."), max_steps=1)
    logged = Path(run.trainer.log_dir, "hparams.yaml").read_text()
    assert "rollout.num_generations: 4" in logged and "model.learning_rate: 1.0e-06" in logged
    assert not any(b"key-5f0c9a1e" in file.read_bytes() for file in Path().rglob("*") if file.is_file())


def test_a_new_run_neither_overwrites_an_export_nor_mixes_episodes(transformers_engine):
    fit(transformers_engine, callbacks=[ExportModel("model"), SaveEpisodes("episodes")])
    with pytest.raises(InputError, match="holds an earlier export"):
        fit(transformers_engine, callbacks=[ExportModel("model")])
    run = fit(transformers_engine, None, {"test": tiny.make_rows(1)}, None, [SaveEpisodes("episodes")], max_steps=1)
    for _ in range(2):
        run.trainer.test(run.module, datamodule=run.data, verbose=False)
    files = {one.name: len(list(one.iterdir())) for one in Path("episodes").iterdir()}
    assert files == {"train": 1, "train-1": 2, "test": 1, "test-1": 1}
