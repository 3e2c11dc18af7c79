"""Critics, references, teachers, reward models and reused rollouts, in a real Trainer."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from peft import LoraConfig
from transformers import AutoModelForSequenceClassification

from lightning_rollout import PolicyModule, RewardModel, make_algorithm, token_logprobs
from lightning_rollout.algorithms import PRESETS
from lightning_rollout.errors import InputError
from tests import tiny
from tests.runs import fit, make_module
from tests.support import strategies
from tests.support.strategies import GAP


def tokens(run, field, update=0):
    return torch.cat([getattr(microbatch, field).detach() for microbatch in run.batches[update][1]])


@pytest.mark.parametrize("name", sorted(PRESETS.keys() - {"distill"}))
def test_every_preset_raises_the_reward(transformers_engine, name):
    run = fit(transformers_engine, make_module(algorithm=name), rollout={"num_generations": 8}, max_steps=24)
    assert run.metrics[-1]["reward"] > run.metrics[0]["reward"] + 0.3


def test_distillation_needs_no_reward_and_approaches_the_teacher(transformers_engine):
    teacher = tiny.make_model(seed=3, num_hidden_layers=1)
    module = make_module(algorithm=make_algorithm("distill", teacher=teacher))
    run = fit(transformers_engine, module, rollout={"reward_funcs": None, "num_generations": 16}, max_steps=20)
    (microbatch,) = run.batches[0][1]
    expected = token_logprobs(teacher, microbatch) - token_logprobs(tiny.make_model(), microbatch)
    torch.testing.assert_close(microbatch.advantages, expected.detach(), atol=1e-4, rtol=0)
    assert run.metrics[-1]["kl"] < 0.75 * run.metrics[0]["kl"]


def test_a_teacher_with_another_vocabulary_is_refused(transformers_engine, tmp_path):
    tokenizer = tiny.make_tokenizer()
    tiny.make_model().save_pretrained(tmp_path / "teacher")
    tokenizer.save_pretrained(tmp_path / "teacher")
    file = tmp_path / "teacher" / "tokenizer.json"
    file.write_text(file.read_text().replace('"w7"', '"seven"'))
    with pytest.raises(InputError, match="another vocabulary"):
        fit(transformers_engine, make_module(algorithm=make_algorithm("distill", teacher=tmp_path / "teacher")))


@pytest.mark.parametrize(
    "peft_config",
    [None, *(LoraConfig(target_modules="all-linear", init_lora_weights=start) for start in (True, "pissa"))],
)
def test_ppo_experiences_carry_what_the_formulas_say(transformers_engine, model_folder, peft_config):
    algorithm = make_algorithm("ppo", beta=0.2, lam=1.0)
    module = PolicyModule(model_folder, 3e-3, algorithm, peft_config)
    run = fit(transformers_engine, module, {"max_tokens_per_microbatch": 40}, max_steps=5)
    advantages = tokens(run, "advantages", 4)
    assert (advantages.mean().item(), advantages.std().item()) == pytest.approx((0, 1), abs=1e-4)
    assert tokens(run, "values", 4).abs().mean() > 1e-3
    assert (
        torch.corrcoef(torch.stack([advantages, tokens(run, "returns", 4) - tokens(run, "values", 4)]))[0, 1] > 0.9999
    )
    for batch in run.batches[4][1]:
        torch.testing.assert_close(
            batch.ref_logprobs, token_logprobs(tiny.make_model(), batch).detach(), atol=1e-4, rtol=0
        )
        scores = batch.rewards + 0.2 * (batch.old_logprobs - batch.ref_logprobs)
        for own in (batch.sample_index == sample for sample in batch.sample_index.unique()):
            (reward,) = tiny.low_tokens([batch.target_ids[own].tolist()])
            assert scores[own].tolist() == pytest.approx([0] * (int(own.sum()) - 1) + [reward], abs=1e-5)
            torch.testing.assert_close(batch.returns[own], batch.rewards[own].flip(0).cumsum(0).flip(0))


def test_a_rollout_serves_several_updates_with_one_sync(transformers_engine, monkeypatch):
    versions, load = [], transformers_engine.load_weights
    monkeypatch.setattr(transformers_engine, "load_weights", lambda *args: (versions.append(args[1]), load(*args)))
    algorithm = make_algorithm("grpo", num_iterations=2, num_minibatches=2)
    run = fit(transformers_engine, make_module(algorithm=algorithm, learning_rate=0.01), max_steps=8)
    assert versions == [0, 4]
    assert run.rows[:2] == run.rows[2:4] != run.rows[4:6]
    assert len({*run.rows[0], *run.rows[1]}) == 4
    assert [metrics["weights/staleness"] for metrics in run.metrics] == [0, 1, 2, 3] * 2
    assert run.metrics[0]["clip_ratio/region_mean"] == 0 < run.metrics[3]["clip_ratio/region_mean"]
    assert max(metrics[GAP] for metrics in run.metrics) < 1e-3
    assert tokens(run, "loss_weights", 1).sum() == pytest.approx(1)
    with pytest.raises(InputError, match="accumulate_grad_batches"):
        fit(transformers_engine, make_module(algorithm=algorithm), accumulate_grad_batches=2)


@pytest.mark.parametrize("stop", [1, 4, 7, 12])
def test_ppo_resumes_within_a_rollout_with_its_original_reference(transformers_engine, stop):
    def run(**options):
        algorithm = make_algorithm("ppo", num_minibatches=2, beta=0.1, kl_target=0.01, kl_horizon=16)
        return fit(transformers_engine, make_module(algorithm=algorithm), max_steps=14, **options)

    whole = run(
        callbacks=[ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)], enable_checkpointing=True
    )
    resumed = run(ckpt_path=f"step={stop}.ckpt")
    torch.testing.assert_close(resumed.module.state_dict(), whole.module.state_dict(), atol=0, rtol=0)
    assert {name.partition(".")[0] for name in torch.load(f"step={stop}.ckpt")["state_dict"]} == {"model", "critic"}
    assert [whole.metrics[step]["kl_coef"] for step in (0, 4, 8)] == pytest.approx([0.1, 0.08, 0.096])


def test_kl_in_the_loss_keeps_the_policy_near_the_reference(transformers_engine):
    def final_kl(beta):
        return fit(transformers_engine, make_module(algorithm=make_algorithm("grpo", beta=beta)), max_steps=12).metrics[
            -1
        ]["kl"]

    assert final_kl(3.0) < 0.5 * final_kl(1e-3)


def test_truncated_and_unscored_episodes_carry_no_loss(transformers_engine):
    def unless_odd(completion_ids):
        return [None if ids[0] % 2 else float(ids[0]) for ids in completion_ids]

    module = make_module(algorithm=make_algorithm("reinforce_pp", mask_truncated_completions=True))
    rollout = {"reward_funcs": unless_odd, "max_completion_length": 40, "num_generations": 16}
    run = fit(transformers_engine, module, rollout=rollout, max_steps=1)
    kept = [one for one in run.episodes if one.reward is not None and one.turns[0].finish_reason == "stop"]
    assert 0 < len(kept) < len(run.episodes) / 2
    assert sorted(tokens(run, "target_ids").tolist()) == sorted(token for one in kept for token in one.token_ids)


def test_dynamic_sampling_replaces_flat_groups_in_one_wake_and_has_a_limit(transformers_engine):
    def varying(**changes):
        module, data = (
            make_module(algorithm=make_algorithm("dapo", **changes)),
            {"train": tiny.make_rows(99), "prompts_per_step": 8},
        )
        run = fit(transformers_engine, module, data, {"reward_funcs": strategies.rarely}, max_steps=1)
        assert len(set(run.rows[0])) == 8
        return sum(group.varies for group in run.batches[0][1].groups)

    assert varying(max_resamples=0) < varying(max_resamples=30) == 8
    calls = []
    fit(
        transformers_engine,
        make_module(algorithm="dapo"),
        rollout={"reward_funcs": lambda prompts: calls.append(1) or [0] * 4},
        max_steps=1,
    )
    assert len(calls) == 4 * (1 + 4)


def test_an_algorithm_of_your_own_parts(transformers_engine):
    def best_only(rewards):
        return [float(reward == max(rewards)) for reward in rewards]

    algorithm = make_algorithm(
        "grpo", advantage=best_only, policy_loss=lambda ratio, logprobs, advantages: -advantages * logprobs
    )
    run = fit(transformers_engine, make_module(algorithm=algorithm), rollout={"num_generations": 8}, max_steps=15)
    assert set(tokens(run, "advantages").tolist()) == {0, 1}
    assert run.metrics[-1]["reward"] > run.metrics[0]["reward"] + 0.3


@pytest.mark.parametrize("changes", [{}, {"pad_token_id": None}, {"num_labels": 2}])
def test_a_reward_model_scores_a_batch_as_it_would_each_text(tmp_path, changes):
    folder = tiny.save_classifier(tmp_path / "judge", **changes)
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), tiny.make_tokenizer()
    prompt, answers = (
        [{"role": "user", "content": "w1"}],
        [[{"role": "assistant", "content": text}] for text in ("w2", "w3 w4 w5", "")],
    )
    logits = torch.cat(
        [model(**tokenizer.apply_chat_template(prompt + one, return_tensors="pt")).logits for one in answers]
    )
    expected = logits.softmax(dim=1)[:, 1] if "num_labels" in changes else logits[:, 0]
    assert RewardModel(folder)([prompt] * 3, answers) == pytest.approx(expected.tolist(), abs=1e-5)


def test_a_real_classifier_with_its_own_tokenizer_and_a_text_too_long_for_it():
    judge = RewardModel("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "POSITIVE")
    good, bad = judge(
        ["The film is long. " * 200] * 2, ["It is wonderful, I loved it. " * 60, "It is awful, I hated it. " * 60]
    )
    assert bad < 0.1 and good > 0.9


def test_a_model_that_is_no_classifier_or_a_wrong_label_is_refused(model_folder, classifier_folder):
    with pytest.raises(InputError, match="sequence classifier"):
        RewardModel(model_folder)
    with pytest.raises(InputError, match="LABEL_0"):
        RewardModel(classifier_folder, "good")


def test_ppo_raises_a_reward_model_that_leaves_the_device_between_uses(transformers_engine, classifier_folder):
    module = make_module(algorithm="ppo")
    rollout = {
        "reward_funcs": str(classifier_folder),
        "num_generations": 16,
        "max_completion_length": 2,
        "offload": "optimizer",
    }
    run = fit(transformers_engine, module, {"train": tiny.make_rows(4)}, rollout, max_steps=30)
    assert run.metrics[-1]["rewards/judge/mean"] > run.metrics[0]["rewards/judge/mean"] + 0.5
