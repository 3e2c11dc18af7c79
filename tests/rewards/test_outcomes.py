"""What counts as success, and what an episode earns that a limit ended."""

from functools import partial

import pytest

from lightning_rollout import make_algorithm
from lightning_rollout.errors import InputError
from lightning_rollout.rewards import format_reward
from tests import tiny
from tests.runs import fit, make_module
from tests.support.episodes import play


def wrong(completions):
    return [0] * len(completions)


def tidy(completions):
    return [1 + place % 2 for place in range(len(completions))]


@pytest.mark.parametrize(
    ("rollout", "counts"),
    [
        ({"reward_funcs": [wrong, tidy], "main_reward": "wrong"}, "accuracy"),
        ({"reward_funcs": {"quiz": [wrong, tidy]}, "main_reward": {"quiz": "wrong"}}, "accuracy"),
        ({"reward_funcs": [tidy, "exact_match"]}, "accuracy"),
        ({"reward_funcs": [partial(format_reward, format_pattern=".*"), wrong]}, "accuracy"),
        ({"reward_funcs": [tidy, "exact_match"], "main_reward": "tidy"}, "form"),
    ],
)
def test_the_main_reward_decides_pass_at_k_and_dynamic_sampling(transformers_engine, rollout, counts):
    rows = [row | {"answer": "never"} for row in tiny.make_rows(12)]
    data = {"train": {"quiz": rows}, "val": {"quiz": rows[:2]}, "prompts_per_step": 2}
    runs = [
        fit(transformers_engine, make_module(algorithm=algorithm), data, rollout, max_steps=1, num_sanity_val_steps=-1)
        for algorithm in ("grpo", "dapo")
    ]
    assert runs[0].rollout.initial_validation["val/pass@1"] == (counts == "form")
    assert (runs[0].rows == runs[1].rows) == (counts == "form")


def test_a_main_reward_that_is_unknown_or_not_chosen_is_named(transformers_engine):
    with pytest.raises(InputError, match=r"`main_reward` must be one of \['wrong', 'tidy'\].*Did you mean 'tidy'"):
        fit(transformers_engine, rollout={"reward_funcs": [wrong, tidy], "main_reward": "tidi"})
    with pytest.warns(UserWarning, match="Set `main_reward`"):
        fit(transformers_engine, rollout={"reward_funcs": [wrong, tidy]}, max_steps=1)


@pytest.mark.parametrize(("failure", "success"), [(0, 1), (-1, 1), (-2, -1)])
@pytest.mark.parametrize("others", [None, wrong])
def test_running_out_of_turns_cannot_beat_failing(transformers_engine, failure, success, others):
    async def workflow(row, generate):
        ending = next(endings)
        await generate(generate.opening)
        while ending is None:
            await generate(generate.opening)
        return ending

    endings = iter([None, failure, success, success])
    run = play(transformers_engine, data={"prompts_per_step": 1}, workflow=workflow, reward_funcs=others)
    stalled, failed, succeeded, _ = run.episodes
    assert stalled.cut_short and stalled.advantage == failed.advantage < 0 < succeeded.advantage


@pytest.mark.parametrize("truncation", [{"top_k": 20}, {"top_p": 0.7}])
@pytest.mark.parametrize("settings", [{}, {"kl_in": "reward", "kl_estimator": "k1"}, {"num_iterations": 2}])
def test_equal_models_have_no_kl_under_truncated_sampling(transformers_engine, truncation, settings):
    module = make_module(algorithm=make_algorithm("grpo", beta=0.04, advantage="centred", **settings))
    run = fit(transformers_engine, module, rollout={"reward_funcs": wrong} | truncation, max_steps=1)
    assert abs(run.metrics[0]["kl"]) < 1e-6 and run.gradients[0].abs().max() < 1e-6


def test_the_kl_under_truncated_sampling_is_between_the_whole_distributions(transformers_engine):
    reference = tiny.make_model(seed=1)
    module = make_module(algorithm=make_algorithm("grpo", beta=0.04, kl_estimator="k1", reference=reference))
    run = fit(transformers_engine, module, rollout={"top_k": 20}, max_steps=1)
    turns = [episode.turns[0] for episode in run.episodes]
    pairs = zip(tiny.padded_logprobs(tiny.make_model(), turns), tiny.padded_logprobs(reference, turns), strict=True)
    expected = sum((own - other).sum().item() for own, other in pairs) / sum(len(one.token_ids) for one in turns)
    assert run.metrics[0]["kl"] == pytest.approx(expected, abs=1e-4)


def test_rewards_see_the_real_number_of_steps_from_the_sanity_check_on(transformers_engine):
    def reward(completions, trainer_state):
        seen.add((trainer_state.max_steps, trainer_state.num_train_epochs))
        return [0] * len(completions)

    seen, data = set(), {"val": tiny.make_rows(2)}
    options = {"max_steps": -1, "max_epochs": 2, "accumulate_grad_batches": 2}
    run = fit(transformers_engine, data=data, rollout={"reward_funcs": reward}, **options)
    assert seen == {(run.trainer.global_step, 2)} == {(4, 2)}
