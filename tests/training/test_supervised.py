"""Supervised rows add a plain cross-entropy to an update's loss, and change nothing else."""

import json
import random
from dataclasses import replace
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_rollout import (
    PolicyModule,
    RolloutDataModule,
    Supervised,
    accumulate_gradients,
    make_algorithm,
    token_logprobs,
)
from lightning_rollout.chat.codec import Codec
from lightning_rollout.chat.renderer import ChatFormat, Renderer
from lightning_rollout.data.packing import Sample, pack
from lightning_rollout.errors import InputError
from lightning_rollout.policy import prepare
from lightning_rollout.policy.logprobs import uses_trees
from lightning_rollout.records import NO_ENGINE, Completion, Sampling
from lightning_rollout.train import build
from tests import tiny
from tests.runs import fit, make_module
from tests.support import chats, images
from tests.support.configs import settings_of

ROWS = [row | {"completion": " ".join(row["prompt"].split()[::-1])} for row in tiny.make_rows(12)]
USER = {"role": "user", "content": "What is 1 + 2?"}
REPLY = {"role": "assistant", "content": "It is 3."}
LATER_USER = {"role": "user", "content": "And twice that?"}
LATER_REPLY = {"role": "assistant", "content": "That is 6."}


def in_order(rows_per_step=3, weight=0.5):
    return {"supervised": Supervised(ROWS, rows_per_step, weight, shuffle=False)}


def cross_entropy(model, rows):
    """The mean over the completions' tokens and an EOS after each, from the model's own forward pass."""
    tokenizer = tiny.make_tokenizer()
    completions = []
    for row in rows:
        ids = tokenizer.encode(row["completion"], add_special_tokens=False)
        completions.append(Completion(tokenizer.encode(row["prompt"]), [*ids, tiny.EOS], [], "stop", 0))
    return -torch.cat(tiny.padded_logprobs(model, completions)).mean()


def grpo_loss(model, episodes, temperature=1.0, top_k=0):
    """At the first update, where the ratios are 1."""
    loss = 0
    for episode in episodes:
        (turn,) = episode.turns
        ids = torch.tensor([*turn.prompt_ids, *turn.token_ids])
        logits = model(ids[None]).logits[0, len(turn.prompt_ids) - 1 : -1] / temperature
        if top_k:
            logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
        logprobs = logits.log_softmax(dim=-1).gather(1, torch.tensor(turn.token_ids)[:, None])
        loss -= episode.advantage * logprobs.sum()
    return loss / sum(episode.num_tokens for episode in episodes)


def gradient_of(loss, model):
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()))])


def microbatches_of(run):
    return [microbatch for _, batch in run.batches for microbatch in batch]


def tokenised(rows, renderer=None, max_length=None, **options):
    supervised = Supervised(rows, **options)
    supervised.tokenize(renderer or tiny_renderer(chat=False), max_length)
    return supervised


def tiny_renderer(**form):
    return Renderer(Codec(tiny.make_tokenizer(), tiny.make_model()), ChatFormat(**form))


def texts_of(row, renderer):
    decode = renderer.codec.tokenizer.decode
    return [(decode(list(turn.prompt_ids)), decode(turn.token_ids)) for turn in row.turns]


@pytest.mark.filterwarnings("ignore:.*padded rows")
@pytest.mark.parametrize("seed", range(12))
def test_the_gradient_is_that_of_padded_grpo_plus_a_plain_cross_entropy(seed, transformers_engine, monkeypatch):
    generator = random.Random(seed)
    padded = seed % 2 == 1
    sampling = [{}, {"temperature": 0.7}, {"temperature": 1.3, "top_k": 9}][seed % 3]
    max_tokens = [1, 40, 4096][seed // 4]
    accumulation = generator.choice([1, 2, 3])
    rows_per_step = generator.randint(1, 4)
    weight = generator.uniform(0.1, 2)
    if padded:
        monkeypatch.setattr(prepare, "enable_trees", lambda *_: "it cannot take them")
    data = in_order(rows_per_step, weight) | {"max_tokens_per_microbatch": max_tokens}
    rollout = sampling | {"seed": seed}
    run = fit(transformers_engine, data=data, rollout=rollout, accumulate_grad_batches=accumulation, max_steps=1)
    assert uses_trees(run.module.model) != padded
    model = tiny.make_model()
    supervised = cross_entropy(model, ROWS[: rows_per_step * accumulation])
    expected = gradient_of(grpo_loss(model, run.episodes, **sampling) + weight * supervised, model)
    assert tiny.relative_error(run.gradients[0], expected) < 1e-4
    assert run.metrics[-1]["supervised/loss"] == pytest.approx(supervised.item(), rel=1e-4)


def test_the_critic_the_kl_and_the_checks_never_see_supervised_tokens(transformers_engine):
    def first_step(data):
        module = make_module(algorithm=make_algorithm("ppo", beta=0.1, entropy_coef=0.1, num_iterations=1))
        return fit(transformers_engine, module, data | {"max_tokens_per_microbatch": 20}, max_steps=1)

    without = first_step({})
    mixed = first_step(in_order(weight=0))
    assert tiny.relative_error(mixed.gradients[0], without.gradients[0]) < 1e-4
    assert mixed.metrics[0].keys() - without.metrics[0].keys() == {"supervised/loss"}
    for name in ("entropy", "kl", "critic/loss", "loss", "sampling/sampling_logp_difference/max", "weights/staleness"):
        assert mixed.metrics[0][name] == pytest.approx(without.metrics[0][name], abs=1e-4)


def test_a_prompt_that_is_both_sampled_and_supervised_stands_once(transformers_engine):
    data = in_order(1) | {"train": ROWS[:1], "prompts_per_step": 1, "chat": True, "system_prompt": "w7 w8"}
    run = fit(transformers_engine, data=data, max_steps=1)
    (microbatch,) = microbatches_of(run)
    prompt = list(run.episodes[0].turns[0].prompt_ids)
    assert microbatch.input_ids[microbatch.position_ids < len(prompt)].tolist() == prompt
    assert microbatch.supervised_source_index[0] == microbatch.source_index[0] == len(prompt) - 1


@pytest.mark.parametrize("padded", [False, True])
def test_supervised_rows_alone_get_a_weightless_token_that_takes_no_room(padded):
    row = Sample([Completion([5, 6, 7], [8, 9], [], "stop", 0)], 0.0, weight=0.5, supervised=True)
    (microbatch,) = pack([row], Sampling(1), 2.0, 4, padded)
    assert microbatch.input_ids.tolist() == [5, 6, 7, 8]
    assert (microbatch.loss_weights.tolist(), microbatch.engine_index.tolist()) == ([0], [NO_ENGINE])
    assert (microbatch.supervised_target_ids.tolist(), microbatch.supervised_weights.tolist()) == ([8, 9], [1, 1])


class OwnModule(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = tiny.make_model()
        self.tokenizer = tiny.make_tokenizer()

    def loss(self, microbatch):
        """Two passes, of which only one may count for the supervised rows."""
        logprobs = (token_logprobs(self.model, microbatch) + token_logprobs(self.model, microbatch)) / 2
        return -(logprobs * microbatch.advantages * microbatch.loss_weights).sum()

    def training_step(self, batch):
        return accumulate_gradients(self, batch, self.loss)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def test_a_module_and_a_loss_of_your_own_get_the_supervised_loss_once(transformers_engine):
    run = fit(transformers_engine, OwnModule(), in_order() | {"max_tokens_per_microbatch": 40}, max_steps=1)
    model = tiny.make_model()
    expected = gradient_of(grpo_loss(model, run.episodes) + 0.5 * cross_entropy(model, ROWS[:3]), model)
    assert tiny.relative_error(run.gradients[0], expected) < 1e-4


def test_each_update_of_a_rollout_has_the_mean_over_its_own_minibatchs_rows(transformers_engine):
    def equal_rewards(completion_ids):
        return [1.0] * len(completion_ids)

    module = make_module(algorithm=make_algorithm("grpo", num_iterations=2, num_minibatches=2), learning_rate=0.0)
    run = fit(transformers_engine, module, in_order(), {"reward_funcs": equal_rewards}, max_steps=5)
    model = tiny.make_model()
    updates = [ROWS[0:3:2], ROWS[1:2], ROWS[0:3:2], ROWS[1:2], ROWS[3:6:2]]
    for rows, gradient, metrics in zip(updates, run.gradients, run.metrics, strict=True):
        loss = cross_entropy(model, rows)
        assert metrics["supervised/loss"] == pytest.approx(loss.item(), rel=1e-4)
        assert tiny.relative_error(gradient, gradient_of(0.5 * loss, model)) < 1e-4


@pytest.mark.parametrize("settings", [{}, {"num_iterations": 2, "num_minibatches": 2}])
def test_a_resumed_run_ends_on_the_same_weights(settings, transformers_engine):
    """With several updates for each rollout, the checkpoint holds micro-batches with supervised rows."""

    def weights(**options):
        module = make_module(algorithm=make_algorithm("grpo", **settings))
        fit(transformers_engine, module, {"supervised": Supervised(ROWS[:7], 3)}, max_steps=5, **options)
        return torch.nn.utils.parameters_to_vector(module.parameters())

    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1)
    unbroken = weights(callbacks=[saver], enable_checkpointing=True)
    assert torch.equal(weights(ckpt_path="saved/step=2.ckpt"), unbroken)


def test_a_steps_rows_follow_from_the_seed_and_its_number_and_each_pass_has_every_row():
    def places(first_step, count, seed):
        supervised = tokenised(ROWS, rows_per_step=8)
        return [supervised.rows.index(row) for step in supervised.take(first_step, count, seed) for row in step]

    taken = places(0, 3, seed=1)
    assert sorted(taken[:12]) == sorted(taken[12:]) == list(range(12))
    assert taken[:12] != taken[12:]
    assert places(2, 1, seed=1) == taken[16:]
    assert places(0, 3, seed=2) != taken


def test_a_row_with_an_image_trains_as_the_model_reads_it():
    processor = images.make_processor()
    model = images.make_model()
    codec = Codec(processor, model)
    row = {"prompt": "What colour?", "image": images.picture("red"), "completion": "Red."}
    renderer = Renderer(codec, ChatFormat(chat=True))
    (prompt,) = renderer.render_rows({0: row}, "prompt", "the prompts")
    ((turn,),) = (one.turns for one in tokenised([row], renderer).rows)
    assert (list(turn.prompt_ids), turn.images.digest) == (list(prompt.token_ids), prompt.images.digest)
    sampled = Sample([replace(turn, logprobs=[0.0] * len(turn.token_ids))], 0.0)
    packed = [pack([one], Sampling(1), 1.0, 4096, True)[0] for one in (sampled, sampled._replace(supervised=True))]
    for microbatch in packed:
        microbatch.vision = codec.vision.arguments(microbatch.images)
    token_logprobs(model, packed[1])
    torch.testing.assert_close(packed[1].supervised_logprobs, token_logprobs(model, packed[0]))


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3", "gemma3", "phi3", "gptoss"])
@pytest.mark.parametrize("completion", [REPLY["content"], [REPLY]])
def test_the_ids_are_the_templates_through_the_end_of_the_turn(name, completion):
    renderer = chats.make_renderer(name, system_prompt="Be brief.")
    tokenizer = renderer.codec.tokenizer
    row = {"prompt": USER["content"], "completion": completion}
    ((turn,),) = (one.turns for one in tokenised([row], renderer).rows)
    (prompt,) = renderer.render_rows({0: row}, "prompt", "the prompts")
    assert list(turn.prompt_ids) == list(prompt.token_ids)
    chat = [{"role": "system", "content": "Be brief."}, USER, REPLY]
    whole = tokenizer.apply_chat_template(chat, return_dict=False)
    ids = [*turn.prompt_ids, *turn.token_ids]
    assert ids == whole[: len(ids)]
    assert tokenizer.decode(turn.token_ids[:-1]).endswith(REPLY["content"])
    assert turn.token_ids[-1] in renderer.stop_ids


@pytest.mark.parametrize("name", chats.NAMES)
def test_under_every_template_a_chat_trains_on_each_reply_and_on_nothing_that_the_user_said(name):
    renderer = chats.make_renderer(name)
    (row,) = tokenised([{"messages": [USER, REPLY, LATER_USER, LATER_REPLY]}], renderer).rows
    said = [(USER, REPLY), (LATER_USER, LATER_REPLY)]
    for (prompt, trained), (question, reply), turn in zip(texts_of(row, renderer), said, row.turns, strict=True):
        assert question["content"] in prompt and reply["content"] not in prompt
        assert reply["content"] in trained and question["content"] not in trained
        assert [token in renderer.stop_ids for token in turn.token_ids] == [False] * (len(turn.token_ids) - 1) + [True]


def test_thinking_and_tool_calls_are_trained_on_and_tool_results_are_not():
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    chat = [
        USER,
        {"role": "assistant", "content": "", "reasoning_content": "Ask.", "tool_calls": [call]},
        {"role": "tool", "content": "three"},
        {"role": "assistant", "content": "<think>Done.</think>It is 3."},
        LATER_USER,
        LATER_REPLY,
    ]
    tools = [{"name": "add", "description": "Adds numbers."}]
    renderer = chats.make_renderer("qwen3")
    (row,) = tokenised([{"messages": chat, "tools": tools}], renderer).rows
    prompts, trained = zip(*texts_of(row, renderer), strict=True)
    assert trained == (
        '<think>\nAsk.\n</think>\n\n<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><|im_end|>',
        "<think>\nDone.\n</think>\n\nIt is 3.<|im_end|>",
        "<think>\n\n</think>\n\nThat is 6.<|im_end|>",
    )
    assert "Adds numbers." in prompts[0] and "three" in prompts[1] and "Done." not in prompts[2]


def test_a_completion_goes_on_from_a_reply_that_the_prompt_began():
    renderer = chats.make_renderer("qwen2_5")
    (row,) = tokenised([{"prompt": [USER, REPLY | {"content": "It is"}], "completion": " 3."}], renderer).rows
    ((prompt, trained),) = texts_of(row, renderer)
    assert prompt.endswith("assistant\nIt is") and trained == " 3.<|im_end|>"


@pytest.mark.parametrize(("completion", "expected"), [("he end", "he end"), (" so<eos>", " so"), (12, "12")])
def test_text_ends_with_one_eos_and_never_changes_the_prompts_ids(completion, expected):
    """The tokenizer would merge "t" and "h"."""
    renderer = chats.make_renderer("qwen2_5", chat=False)
    (row,) = tokenised([{"Prompt": "At t", "Completion": completion}], renderer).rows
    assert texts_of(row, renderer) == [("At t", expected + chats.EOS)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "w1", "completion": " "}, "'completion' must be text"),
        ({"prompt": "w1"}, "'completion' must be text"),
        ({"completion": "w1"}, "'prompt' must be text"),
        ({"prompt": "w1", "completion": [REPLY]}, "Set `chat=True`"),
        ({"prompt": [USER], "completion": [LATER_USER]}, "no assistant's message"),
        ({"prompt": [USER], "completion": [REPLY, REPLY]}, "follow each other"),
        ({"messages": [USER]}, "no assistant's reply"),
        ({"messages": "w1"}, "must be a list of messages"),
    ],
)
def test_a_bad_row_is_named(row, message):
    good = {"messages": [USER, REPLY]} if "messages" in row else ROWS[0]
    with pytest.raises(InputError, match=f"the supervised data, row 2: .*{message}"):
        tokenised([good, row])


def test_thinking_that_the_template_would_drop_is_refused():
    renderer = chats.make_renderer("deepseekv3", chat=True)
    with pytest.raises(InputError, match=r"row 1: .* leaves out a reply's thinking"):
        tokenised([{"prompt": "Why?", "completion": "<think>Hard to say.</think>Because."}], renderer)


def test_rows_that_are_too_long_are_named_and_left_out():
    rows = [{"prompt": "w1", "completion": "w2"}, {"prompt": "w1", "completion": "w2 w3"}]
    with pytest.warns(UserWarning, match=r"1 of 2 supervised rows .* over 4 tokens.*row 2 \(5\)"):
        assert [row.num_tokens for row in tokenised(rows, max_length=4).rows] == [2]
    with pytest.raises(InputError, match=r"2 of 2 supervised rows .* over 3 tokens"):
        Supervised(rows, max_length=3).tokenize(tiny_renderer(chat=False), 512)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rows_per_step": 0}, "`rows_per_step` must be"),
        ({"weight": -1}, "`weight` must be"),
        ({"weight": float("nan")}, "`weight` must be"),
        ({"max_length": 0}, "`max_length` must be"),
        ({"prompt_key": "promt"}, "Set `prompt_key`.*Did you mean 'prompt'"),
        ({"completion_key": "solution"}, "no column 'solution'.*Set `completion_key`"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        Supervised([ROWS[0] | {"messages": [USER, REPLY]}], **options)


def test_a_source_in_place_of_supervised_is_refused():
    with pytest.raises(InputError, match="`supervised` must be a `Supervised"):
        RolloutDataModule(ROWS, supervised="rows.jsonl")


def test_runs_that_could_not_add_the_loss_are_refused_before_they_start(transformers_engine):
    manual = OwnModule()
    manual.automatic_optimization = False
    with pytest.raises(InputError, match="needs automatic optimization"):
        fit(transformers_engine, manual, in_order())
    with pytest.raises(InputError, match="cannot be used with `replay_routing`"):
        fit(transformers_engine, make_module(tiny.make_model("qwen3_moe")), in_order(), {"replay_routing": True})
    with pytest.raises(InputError, match="1 supervised rows a step cannot fill 2 minibatches"):
        fit(transformers_engine, make_module(algorithm=make_algorithm("grpo", num_minibatches=2)), in_order(1))


class SumsByItself(PolicyModule):
    def training_step(self, batch, batch_idx):
        return sum(self.loss(microbatch) for microbatch in batch)


class ScoresACopy(PolicyModule):
    def loss(self, microbatch):
        return super().loss(replace(microbatch))


@pytest.mark.parametrize("cls", [SumsByItself, ScoresACopy])
def test_a_step_that_leaves_the_loss_out_stops_before_the_weights_change(cls, transformers_engine):
    module = make_module(cls=cls)
    with pytest.raises(InputError, match="`supervised` rows added no loss"):
        fit(transformers_engine, module, in_order())
    assert all(map(torch.equal, module.model.parameters(), tiny.make_model().parameters()))


def test_the_command_builds_it():
    Path("rows.jsonl").write_text("\n".join(json.dumps(row) for row in ROWS))
    overrides = ["_target_=lightning_rollout.Supervised", "source=rows.jsonl", "weight=0.25"]
    settings = settings_of("data.train=rows.jsonl", *(f"+data.supervised.{one}" for one in overrides))
    data = build(settings["data"])
    assert data.supervised.weight == 0.25
    assert data.arguments["supervised.source"] == "rows.jsonl"
