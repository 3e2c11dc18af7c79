"""Rows with given replies, whose cross-entropy joins each update's loss."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from lightning_rollout.chat.given_replies import chat_turns, text_turn
from lightning_rollout.chat.messages import read_prompt
from lightning_rollout.chat.renderer import Renderer
from lightning_rollout.data.lengths import report_too_long
from lightning_rollout.data.sources import Source, Table, find_column, load_table
from lightning_rollout.errors import InputError, did_you_mean, naming_row, require_count, require_optional_count
from lightning_rollout.records import Completion, Messages, MicroBatch, Prompt, SupervisedRow
from lightning_rollout.utils.plain_data import described_arguments


class Supervised:
    """Mixes rows with given replies into RL: each update's loss gains `weight` times their mean cross-entropy.

    A row has a prompt and a completion, each text or a list of messages, or else a whole chat in one column.
    The DataModule's chat settings apply to it as to the RL prompts. See docs/supervised.md.

    Args:
        source: A .jsonl, .json, .csv, .tsv or .parquet file, a hub name, a `datasets.Dataset` or a list of dicts.
        rows_per_step: Rows beside each step's prompts, over all ranks.
        weight: Of the mean over an update's supervised tokens.
        prompt_key: The column of prompts.
        completion_key: The column of what should follow them.
        messages_key: The column of whole chats, which is read if there is no "completion".
        max_length: Rows with more tokens are left out, with a warning. By default, all that fit the model stay.
        shuffle: Shuffles the rows anew for each pass through them.
        dataset_config: For a hub data set, its configuration.
        split: For a hub data set.

    Example::

        supervised = Supervised("solutions.jsonl", rows_per_step=4, weight=0.1)
        data = RolloutDataModule("train.jsonl", chat=True, supervised=supervised)
    """

    def __init__(
        self,
        source: Source,
        rows_per_step: int = 8,
        weight: float = 1.0,
        prompt_key: str = "prompt",
        completion_key: str = "completion",
        *,
        messages_key: str = "messages",
        max_length: int | None = None,
        shuffle: bool = True,
        dataset_config: str | None = None,
        split: str = "train",
    ) -> None:
        arguments = described_arguments(locals(), leave_out=("source",))
        require_count("rows_per_step", rows_per_step)
        require_optional_count("max_length", max_length)
        if isinstance(weight, bool) or not isinstance(weight, int | float) or not 0 <= weight < math.inf:
            raise InputError(f"The supervised `weight` must be a number of at least 0, not {weight!r}.")
        self.rows_per_step = rows_per_step
        self.weight = weight
        self.max_length = max_length
        self.shuffle = shuffle
        table = load_table(source, "supervised", None, None, dataset_config, split)
        self._table = _as_prompts_and_completions(table, prompt_key, completion_key, messages_key)
        self.arguments = arguments | {"source": table.name}  # as plain data, for the run's settings
        self.rows: list[SupervisedRow] = []  # once they are tokenised
        self._order: tuple[list[int], np.ndarray] | None = None  # the latest pass's, after its seed and number

    def check_run(self, automatic_optimization: bool, replay_routing: bool, num_minibatches: int) -> None:
        """Refuses the settings under which an update would lack its supervised loss."""
        if not automatic_optimization:
            raise InputError("`supervised` needs automatic optimization, since `accumulate_gradients` adds its loss.")
        if replay_routing:
            raise InputError("`supervised` cannot be used with `replay_routing`: no engine chose experts for its rows.")
        if self.rows_per_step < num_minibatches:
            raise InputError(f"{self.rows_per_step} supervised rows a step cannot fill {num_minibatches} minibatches.")

    def tokenize(self, renderer: Renderer, max_length: float | None) -> None:
        """Keeps the rows of at most `max_length` tokens, which is the model's context."""
        table = self._table
        limit = min(max_length or math.inf, self.max_length or math.inf)
        rows = []
        too_long = {}
        for prompt in renderer.render_rows(table.rows, "prompt", table.name):
            with naming_row(table.name, prompt.index):
                turns = _turns(renderer, prompt, prompt.columns["completion"])
            length = max(len(turn.prompt_ids) + len(turn.token_ids) for turn in turns)
            if length > limit:
                too_long[prompt.index] = length
            else:
                rows.append(SupervisedRow(turns, self.weight))
        what = f"supervised rows in {table.name}"
        report_too_long(too_long, len(table.rows), what, limit, settings="`max_length`")
        self.rows = rows
        self._order = None

    def take(self, first_step: int, count: int, seed: int) -> list[list[SupervisedRow]]:
        """The rows of each of `count` steps. They follow from the seed and the step's number alone."""
        steps = []
        for step in range(first_step, first_step + count):
            start = step * self.rows_per_step
            steps.append([self._row_at(place, seed) for place in range(start, start + self.rows_per_step)])
        return steps

    def _row_at(self, place: int, seed: int) -> SupervisedRow:
        """`place` counts over all passes through the rows."""
        epoch, place = divmod(place, len(self.rows))
        if not self.shuffle:
            return self.rows[place]
        key = [seed, epoch]
        if self._order is None or self._order[0] != key:
            self._order = (key, np.random.default_rng(key).permutation(len(self.rows)))
        return self.rows[self._order[1][place]]


def require_supervised_loss(microbatches: Iterable[MicroBatch]) -> None:
    """Call it before the optimizer steps, with this rank's micro-batches of the update."""
    if any(one.supervised_target_ids is not None and not one.supervised_loss_added for one in microbatches):
        raise InputError(
            "The `supervised` rows added no loss. `training_step` must return `accumulate_gradients(self, batch, "
            "loss_fn)`, and `loss_fn` must call `token_logprobs` with gradients on, for the very micro-batch that it "
            "is given. The optimizer has not stepped on this batch."
        )


def supervised_loss_totals(microbatches: Iterable[MicroBatch]) -> tuple[float, int]:
    """The sum of the supervised tokens' cross-entropy, and their number. Both add up across ranks."""
    logprobs = [one.supervised_logprobs for one in microbatches if one.supervised_logprobs is not None]
    return -sum(part.sum().item() for part in logprobs), sum(len(part) for part in logprobs)


def _turns(renderer: Renderer, prompt: Prompt, completion: str | Messages) -> list[Completion]:
    if prompt.messages is not None:
        if isinstance(completion, str):
            completion = [{"role": "assistant", "content": completion}]
        return chat_turns(renderer, prompt.messages, completion, prompt.tools)
    if not isinstance(completion, str):
        raise InputError("The completion is a list of messages, and the prompt is plain text. Set `chat=True`.")
    return [text_turn(renderer, prompt, completion)]


def _as_prompts_and_completions(table: Table, prompt_key: str, completion_key: str, messages_key: str) -> Table:
    """Every row gets a checked "prompt" and "completion", whichever columns held them."""
    columns = table.columns
    # A `completion_key` that was chosen and is missing is a mistake, also where there are chats.
    has_chats = (
        completion_key == "completion"
        and not find_column(completion_key, columns)
        and find_column(messages_key, columns)
    )
    keys = {"messages_key": messages_key} if has_chats else {"prompt_key": prompt_key, "completion_key": completion_key}
    found = {}
    for setting, key in keys.items():
        column = find_column(key, columns)
        if column is None:
            raise InputError(
                f"{table.name} has no column {key!r}, only {columns}. Set `{setting}`, or `messages_key` for whole "
                f"chats.{did_you_mean(key, columns)}"
            )
        found[setting] = column
    rows = {}
    for index, row in table.rows.items():
        prompt: str | Messages
        completion: str | Messages
        with naming_row(table.name, index):
            if has_chats:
                prompt, completion = _split_chat(row[found["messages_key"]], messages_key)
            else:
                prompt = read_prompt(row[found["prompt_key"]], prompt_key)
                completion = _read_completion(row[found["completion_key"]], completion_key)
        rows[index] = row | {"prompt": prompt, "completion": completion}
    return replace(table, rows=rows)


def _read_completion(value: Any, column: str) -> str | Messages:
    if type(value) is int:
        return str(value)
    if not isinstance(value, str) and not isinstance(value, Iterable):
        raise InputError(f"{column!r} must be text or a list of messages, not {value!r:.80}.")
    completion = read_prompt(value, column)
    if not isinstance(completion, str) and all(message["role"] != "assistant" for message in completion):
        raise InputError(f"{column!r} has no assistant's message to train on.")
    return completion


def _split_chat(value: Any, column: str) -> tuple[Messages, Messages]:
    """Before the first reply. A greeting that opens the chat replies to nothing, and is part of the prompt."""
    chat = read_prompt(value, column)
    if isinstance(chat, str):
        raise InputError(f"{column!r} must be a list of messages, not {value!r:.80}.")
    for place in range(1, len(chat)):
        if chat[place]["role"] == "assistant":
            return chat[:place], chat[place:]
    raise InputError(f"{column!r} has no assistant's reply to train on.")
