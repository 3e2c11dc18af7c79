"""The DataModule that reads prompts and yields the experiences generated from them."""

import warnings
from functools import partial
from typing import Any

from lightning.pytorch import LightningDataModule
from typing_extensions import override

from lightning_rollout.chat.codec import ChatFormat, Codec
from lightning_rollout.data.sources import Source, Table, hold_out, load_table
from lightning_rollout.errors import InputError, require_count
from lightning_rollout.records import Prompt
from lightning_rollout.training.loaders import Rollouts, TrainingLoader, ValidationLoader


class RolloutDataModule(LightningDataModule):
    """
    Args:
        train: A .jsonl, .json, .csv, .tsv or .parquet file, a hub name, a `datasets.Dataset` or a list of dicts.
        val: The same, or how many of the training rows to hold out: a count or a share.
        prompt_key: The column of prompts, each text or a list of messages. All columns go to the rewards.
        prompts_per_step: Prompts in each `training_step`, over all ranks.
        max_tokens_per_microbatch: Bounds the memory of a forward and backward pass, and never changes the gradient.
        answer_key: A column that the rewards also receive as `answer`.
        chat: Sends text prompts as a user's message, through the chat template.
        system_prompt: Begins every chat that has none. Implies `chat`.
        chat_template_kwargs: For the template, such as `enable_thinking`.
        max_prompt_length: Longer prompts are left out, with a warning. By default, all that fit the model stay.
        shuffle: Shuffles the training prompts anew each epoch.
        dataset_config: For a hub data set, its configuration.
        train_split: For a hub data set.
        val_split: For a hub data set.
    """

    def __init__(
        self,
        train: Source,
        val: Source | float | None = None,
        prompt_key: str = "prompt",
        prompts_per_step: int = 8,
        max_tokens_per_microbatch: int = 4096,
        *,
        answer_key: str | None = None,
        chat: bool | None = None,
        system_prompt: str | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        max_prompt_length: int | None = None,
        shuffle: bool = True,
        dataset_config: str | None = None,
        train_split: str = "train",
        val_split: str = "test",
    ) -> None:
        super().__init__()
        require_count("prompts_per_step", prompts_per_step)
        require_count("max_tokens_per_microbatch", max_tokens_per_microbatch)
        if max_prompt_length is not None:
            require_count("max_prompt_length", max_prompt_length)
        self.prompt_key, self.prompts_per_step, self.shuffle = prompt_key, prompts_per_step, shuffle
        self.max_tokens_per_microbatch, self.max_prompt_length = max_tokens_per_microbatch, max_prompt_length
        self._format = ChatFormat(chat, system_prompt, chat_template_kwargs or {})
        self.tables = {"train": load_table(train, "training", prompt_key, answer_key, dataset_config, train_split)}
        if isinstance(val, int | float):
            self.tables["train"], self.tables["val"] = hold_out(self.tables["train"], val)
        elif val is not None:
            self.tables["val"] = load_table(val, "validation", prompt_key, answer_key, dataset_config, val_split)
        else:  # Lightning then sees a DataModule without validation
            self.val_dataloader = partial(LightningDataModule.val_dataloader, self)  # type: ignore[method-assign]
        self.prompts: dict[str, list[Prompt]] = {}
        self.rollouts: Rollouts | None = None  # set by the callback

    def tokenize(self, codec: Codec, room: float) -> int:
        """Keeps the prompts of at most `room` tokens, and returns the length of the longest."""
        limit = min(room, self.max_prompt_length or room)
        self.prompts = {stage: self._fitting_prompts(table, codec, limit) for stage, table in self.tables.items()}
        return max(len(prompt.token_ids) for prompts in self.prompts.values() for prompt in prompts)

    @override
    def train_dataloader(self) -> TrainingLoader:
        return TrainingLoader(*self._loader_arguments("train"), self.shuffle, self.max_tokens_per_microbatch)

    @override
    def val_dataloader(self) -> ValidationLoader:
        return ValidationLoader(*self._loader_arguments("val"))

    def _loader_arguments(self, stage: str) -> tuple[Any, Rollouts, list[Prompt], int]:
        if self.rollouts is None:
            raise InputError("RolloutDataModule needs a RolloutCallback among the Trainer's `callbacks`.")
        return self.trainer, self.rollouts, self.prompts[stage], self.prompts_per_step

    def _fitting_prompts(self, table: Table, codec: Codec, limit: float) -> list[Prompt]:
        contents = {index: row[self.prompt_key] for index, row in table.rows.items()}
        encoded = dict(zip(contents, codec.encode(contents, self._format, table.name), strict=True))
        if too_long := [f"row {index + 1} ({len(ids)})" for index, ids in encoded.items() if len(ids) > limit]:
            message = (
                f"{len(too_long)} of {len(encoded)} prompts in {table.name} are over {limit} tokens, the most that "
                f"`max_prompt_length`, `max_completion_length` and the context allow: {', '.join(too_long[:10])}"
                + (" and more." if len(too_long) > 10 else ".")
            )
            if len(too_long) == len(encoded):
                raise InputError(message)
            warnings.warn(f"{message} They are left out.", stacklevel=1)
        return [
            Prompt(index, contents[index], table.rows[index], ids)
            for index, ids in encoded.items()
            if len(ids) <= limit
        ]
