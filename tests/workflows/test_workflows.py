import asyncio
import threading
from itertools import pairwise

import pytest

from lightning_rollout import EpisodeOver, TextArena, TextEnvironment, make_algorithm
from lightning_rollout.errors import InputError, WorkflowError
from tests import tiny
from tests.runs import fit
from tests.support import chats
from tests.support.agents import add, fail, make_agent_module
from tests.support.episodes import LowWords, assert_is_the_plain_gradient, contents, play


async def three_turns(row, generate):
    messages = list(generate.opening)
    for _ in range(3):
        messages += [await generate(messages), {"role": "user", "content": "w2 w3"}]


def test_results_and_errors_of_tools_go_back_as_text_and_only_sampled_tokens_are_trained(engine):
    run = play(engine, tools=[add, fail], num_generations=16, max_failure_ratio=1)
    assert {"3", "OSError: w7", "NameError: There is no tool 'missing', only ['add', 'fail']."} == {
        *contents(run, "tool")
    }
    assert contents(run, "user") and all("could not be read" in text for text in contents(run, "user"))
    assert 0 < run.metrics[0]["tools/failure_frequency"] < 1 and run.metrics[0]["episodes/mean_turns"] > 1
    assert_is_the_plain_gradient(run)


def test_each_call_goes_on_from_the_sampled_ids_and_the_history_is_trained_once(transformers_engine):
    run = play(transformers_engine, workflow=three_turns)
    tokenizer, ((_, batch),) = run.module.tokenizer, run.batches
    for before, after in (pair for episode in run.episodes for pair in pairwise(episode.turns)):
        sampled = before.token_ids[:-1] if before.finish_reason == "stop" else before.token_ids
        if not set(sampled) & set(tokenizer.all_special_ids):  # which the reply's text leaves out
            assert list(after.prompt_ids) == [
                *before.prompt_ids,
                *sampled,
                *tokenizer.convert_tokens_to_ids(["</s>", "<user>", "w2", "w3", "</s>", "<assistant>"]),
            ]
    trained = [turn for episode in run.episodes if episode.advantage for turn in episode.turns]
    sequences = [(*turn.prompt_ids, *turn.token_ids) for turn in trained]
    prefixes = {sequence[:end] for sequence in sequences for end in range(1, len(sequence))}
    assert sum(len(microbatch.input_ids) for microbatch in batch) == len(prefixes)
    assert_is_the_plain_gradient(run)


async def unrelated_calls(row, generate):
    for start in ("w1", "w2", "w3"):
        await generate(f"{start} {row['prompt']} " * 4)
        generate.reward(len(generate.episode.turns))
    return 10


@pytest.mark.parametrize("algorithm", ["grpo", "gspo", "ppo", "reinforce_pp"])
def test_the_size_of_micro_batches_does_not_change_an_episode_of_unrelated_calls(transformers_engine, algorithm):
    small, large = (
        play(
            transformers_engine,
            make_agent_module(algorithm=make_algorithm(algorithm, num_iterations=2)),
            {"max_tokens_per_microbatch": size, "prompts_per_step": 2},
            steps=2,
            workflow=unrelated_calls,
        )
        for size in (24, 4096)
    )
    assert tiny.relative_error(small.gradients[1], large.gradients[1]) < 1e-3
    _, batch = small.batches[0]
    samples = sum(len(microbatch.sample_ids) for microbatch in batch)
    episodes = sum(len(group.episodes) for group in batch.groups)
    assert (samples <= episodes) == (algorithm == "gspo")  # the others' calls may part


def test_step_rewards_add_up_and_a_critic_sees_each_at_its_own_turn(transformers_engine):
    module = make_agent_module(algorithm=make_algorithm("ppo", beta=0.0, num_iterations=1, num_minibatches=1))
    run = play(
        transformers_engine,
        module,
        {"prompts_per_step": 1},
        workflow=unrelated_calls,
        reward_funcs=None,
        num_generations=1,
    )
    (episode,), ((microbatch,),) = run.episodes, [batch for _, batch in run.batches]
    assert episode.reward == run.metrics[0]["rewards/workflow/mean"] == 16
    expected = [
        [0] * (len(turn.token_ids) - 1) + [reward] for turn, reward in zip(episode.turns, (1, 2, 13), strict=True)
    ]
    assert [part.tolist() for part in microbatch.rewards.split(list(map(len, expected)))] == expected


def test_a_tool_that_hangs_holds_up_only_its_own_episode(transformers_engine):
    calls, others_done, release = [], threading.Event(), threading.Event()

    def add(a: int, b: int):
        calls.append(place := len(calls))
        if place == 0:
            assert others_done.wait(30)
            return "w9"
        if place == 1:
            release.wait()
        return 3

    def reward(completions, **_):
        if len(calls) > 1:
            others_done.set()
        return [0.0] * len(completions)

    run = play(transformers_engine, tools=[add], tool_timeout=3, reward_funcs=reward, num_generations=8)
    release.set()
    results = contents(run, "tool")
    assert results.count("w9") == results.count("TimeoutError: The tool did not answer within 3 seconds.") == 1


@pytest.mark.parametrize("limit", [{"max_turns": 2}, {"max_turns": 99, "max_context_length": 40}])
def test_a_limit_ends_the_episode_which_is_still_scored(transformers_engine, limit):
    async def endless(row, generate):
        messages = list(generate.opening)
        while True:
            messages += [await generate(messages), {"role": "user", "content": "w2"}]

    run = play(transformers_engine, workflow=endless, **limit)
    assert run.metrics[0]["completions/clipped_ratio"] == 1 and run.metrics[0]["frac_unscored"] == 0
    assert all(len(one.turns) <= limit["max_turns"] for one in run.episodes)
    turns = [turn for episode in run.episodes for turn in episode.turns]
    assert max(len(turn.prompt_ids) + len(turn.token_ids) for turn in turns) <= 40


def test_a_workflow_can_catch_the_limit_and_give_its_own_reward(transformers_engine):
    async def stubborn(row, generate):
        try:
            await three_turns(row, generate)
        except EpisodeOver:
            return -1

    run = play(transformers_engine, workflow=stubborn, max_turns=2, reward_funcs=None)
    assert {episode.reward for episode in run.episodes} == {-1}


def test_an_episode_that_raises_or_hangs_is_counted_and_never_a_zero(transformers_engine):
    async def flaky(row, generate):
        reply = await generate(generate.opening)
        if row["number"] == 0:
            raise KeyError("broken")
        if row["number"] == 1:
            await asyncio.sleep(600)
        return float("nan") if row["number"] == 2 else len(reply["content"])

    with pytest.warns(UserWarning, match=r"(?s)12 episodes failed.*row [13].*(KeyError: 'broken'|finite number)"):
        run = play(transformers_engine, data={"shuffle": False}, workflow=flaky, episode_timeout=0.5)
    assert [episode.reward is None for episode in run.episodes] == [True] * 12 + [False] * 20
    assert run.metrics[0]["episodes/failed_ratio"] == 12 / 32
    trained = sum((microbatch.loss_weights > 0).sum() for microbatch in run.batches[0][1])
    assert trained == sum(episode.num_tokens for episode in run.episodes[12:] if episode.advantage)


def test_waiting_for_the_model_does_not_count_towards_the_time_limit(transformers_engine, monkeypatch):
    async def slowly(*args):
        await asyncio.sleep(0.7)
        return await generate(*args)

    generate = transformers_engine.generate
    monkeypatch.setattr(transformers_engine, "generate", slowly)
    assert play(transformers_engine, workflow=three_turns, episode_timeout=0.6).metrics[0]["episodes/failed_ratio"] == 0


async def broken(row, generate):
    return row["no such column"]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"workflow": broken}, WorkflowError, r"(?s)32 of 32 episodes failed.*no such column"),
        ({"workflow": three_turns, "reward_funcs": None}, WorkflowError, "returned no reward"),
        ({"workflow": lambda row, generate: 1}, InputError, "async function"),
        ({"workflow": "nowhere.py:play"}, InputError, "workflow 'nowhere.py:play' could not be loaded"),
        ({"workflow": broken, "tools": [add]}, InputError, "replaces `tools`"),
        ({"tools": [add, add]}, InputError, "same name"),
        ({"tools": [add], "reward_funcs": None}, InputError, "needs `reward_funcs`"),
        ({"tools": [add], "max_context_length": 9}, InputError, "the tools take 1"),
        ({"environment_factory": object}, InputError, "needs a `reset`"),
        ({"data": {"prompt_key": None}}, InputError, "only with a `workflow`"),
    ],
)
def test_what_cannot_work_stops_the_run_with_its_cause(transformers_engine, options, error, message):
    with pytest.raises(error, match=message):
        play(transformers_engine, **options)


class Counter:
    """Written for TRL."""

    made = 0

    def __init__(self):
        Counter.made += 1

    def reset(self, number, **kwargs):
        self.total = 0
        return f" w{number}"

    def add(self, a: int, b: int) -> int:
        """Adds to the total.

        Args:
            a: The first.
            b: The second.
        """
        self.total += a + b
        return self.total

    def get_reward(self):
        return self.total


def test_an_environment_written_for_trl(transformers_engine):
    def doubled(environments, **_):
        return [2 * environment.total for environment in environments]

    Counter.made = 0
    run = play(transformers_engine, steps=2, environment_factory=Counter, reward_funcs=doubled)
    additions = [
        sum(message["content"].isdigit() for message in one.messages if message["role"] == "tool")
        for one in run.episodes
    ]
    assert [episode.reward for episode in run.episodes] == [9 * count for count in additions] and any(additions)
    assert Counter.made <= 32
    group = run.batches[0][1].groups[0]
    shown = run.module.tokenizer.decode(group.episodes[0].turns[0].prompt_ids)
    assert f"{group.prompt.content} w{group.prompt.index} </s>" in shown


def test_an_environments_action_is_the_reply_without_its_thinking(scripted_engine):
    class Once:
        def reset(self, seed):
            return "Move.", {}

        def step(self, action):
            return "", float(action == "[e4]"), True, False, {}

    rollout, data = {"workflow": TextEnvironment(Once), "reward_funcs": None}, {"train": [{}], "prompt_key": None}
    run = scripted_engine.run(chats.make_tokenizer("qwen3_5_think"), ["[d4]?</think>[e4]<|im_end|>"], data, rollout)
    assert run.episodes[0].reward == 1


def test_held_out_reward_rises_in_an_environment_without_prompts(transformers_engine):
    rows = [{"seed": seed} for seed in range(30)]
    data = {"train": rows[:24], "val": rows[24:], "prompt_key": None, "prompts_per_step": 4, "chat": None}
    rollout = {
        "workflow": TextEnvironment(LowWords),
        "reward_funcs": None,
        "num_generations": 8,
        "max_completion_length": 2,
    }
    rollout |= {"val_temperature": 1.0, "val_num_generations": 8}
    run = fit(transformers_engine, make_agent_module(), data, rollout, max_steps=18, num_sanity_val_steps=-1)
    assert run.trainer.callback_metrics["val/reward"] > run.rollout.initial_validation["val/reward"] + 1


def test_a_real_textarena_game(transformers_engine):
    words = [f"[{number % 20 + 1}]" + "." * (number // 20) for number in range(len(tiny.WORDS))]
    module = make_agent_module()
    module.tokenizer = tiny.make_tokenizer(words)
    module.model.generation_config.eos_token_id = tiny.EOS
    data = {"train": [{} for _ in range(4)], "prompt_key": None, "prompts_per_step": 4}
    game = TextArena("GuessTheNumber-v0")
    run = play(
        transformers_engine,
        module,
        data,
        workflow=game,
        reward_funcs=None,
        max_completion_length=1,
        max_turns=12,
        num_generations=8,
    )
    assert run.metrics[0]["episodes/failed_ratio"] == 0 and run.gradients[0].any()
    assert max(hint.count("[GAME]") for hint in contents(run, "user")) <= 2
    for group in run.batches[0][1].groups:  # all its episodes are told of one secret number
        moves = [pair for episode in group.episodes for pair in pairwise(one["content"] for one in episode.messages)]
        below, above = (
            [int(guess.strip("[].")) for guess, hint in moves if f"is {word}." in hint] for word in ("higher", "lower")
        )
        assert below + above and max(below, default=0) + 1 < min(above, default=21)
