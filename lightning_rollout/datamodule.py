"""The DataModule that reads prompts and yields the experiences generated from them."""

from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any

from lightning.pytorch import LightningDataModule
from typing_extensions import override

from lightning_rollout.chat.codec import Codec
from lightning_rollout.chat.renderer import ChatFormat, Renderer
from lightning_rollout.data.holding_out import hold_out
from lightning_rollout.data.keys import digest, prompt_digest
from lightning_rollout.data.lengths import report_too_long
from lightning_rollout.data.order import PromptOrder
from lightning_rollout.data.sampler import Sampler, check_sampler
from lightning_rollout.data.sets import Sets, load_sets
from lightning_rollout.data.sources import Table
from lightning_rollout.data.supervised import Supervised
from lightning_rollout.endpoint.settings import Endpoint
from lightning_rollout.errors import InputError, require_count, require_optional_count
from lightning_rollout.patches.lightning import hide_val_dataloader
from lightning_rollout.records import Prompt
from lightning_rollout.rollout.coordinator import Coordinator
from lightning_rollout.rollout.loaders import EvaluationLoader, TrainingLoader
from lightning_rollout.utils.plain_data import described_arguments


class RolloutDataModule(LightningDataModule):
    """Reads and checks the prompts, and yields the batches that a RolloutCallback generates from them.

    Args:
        train: A .jsonl, .json, .csv, .tsv or .parquet file, a hub name, a `datasets.Dataset` or a list of dicts.
            Or a dict of such sets by name, to mix: see docs/data.md. Or an `Endpoint`, for outside agents.
        val: The same, or how many of the training rows to hold out: a count or a share.
        prompt_key: The column of prompts, each text or a list of messages. All columns go to the rewards.
            None if a workflow needs only the row.
        prompts_per_step: Prompts in each `training_step`, over all ranks.
        max_tokens_per_microbatch: That a layer takes at once, which bounds memory and never changes the gradient.
            A longer sequence runs in chunks. By default it is what fits the GPU, or 4096 on a CPU.
        test: For `Trainer.test` and `predict`. By default they use `val`.
        supervised: Rows with given replies, whose cross-entropy joins each update's loss: see docs/supervised.md.
        answer_key: A column that the rewards also receive as `answer`.
        chat: Sends text prompts as a user's message, through the chat template.
        system_prompt: Begins every chat that has none. Implies `chat`.
        chat_template_kwargs: For the template, such as `enable_thinking`.
        max_prompt_length: Longer prompts are left out, with a warning. By default, all that fit the model stay.
        shuffle: Shuffles the training prompts anew each epoch.
        sampler: Chooses the training prompts, in place of that order: see docs/extending.md.
        dataset_config: For a hub data set, its configuration.
        train_split: For a hub data set.
        val_split: For a hub data set, in `val` and `test`.

    Example::

        data = RolloutDataModule("train.jsonl", val=200, prompt_key="question", chat=True, prompts_per_step=64)
    """

    def __init__(
        self,
        train: Sets | Endpoint | None = None,
        val: Sets | float | None = None,
        prompt_key: str | None = "prompt",
        prompts_per_step: int = 8,
        max_tokens_per_microbatch: int | None = None,
        *,
        test: Sets | None = None,
        supervised: Supervised | None = None,
        answer_key: str | None = None,
        chat: bool | None = None,
        system_prompt: str | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        max_prompt_length: int | None = None,
        shuffle: bool = True,
        sampler: Sampler | None = None,
        dataset_config: str | None = None,
        train_split: str = "train",
        val_split: str = "test",
    ) -> None:
        arguments = described_arguments(locals(), leave_out=("train", "val", "test"))
        super().__init__()
        require_count("prompts_per_step", prompts_per_step)
        require_optional_count("max_tokens_per_microbatch", max_tokens_per_microbatch)
        require_optional_count("max_prompt_length", max_prompt_length)
        if supervised is not None:
            if not isinstance(supervised, Supervised):
                raise InputError(f"`supervised` must be a `Supervised(source, ...)`, not {supervised!r:.80}.")
            arguments |= {f"supervised.{name}": value for name, value in supervised.arguments.items()}
        self.prompts_per_step = prompts_per_step
        self.max_tokens_per_microbatch = max_tokens_per_microbatch
        self.max_prompt_length = max_prompt_length
        self.shuffle = shuffle
        self.sampler = sampler
        self.supervised = supervised
        self.format = ChatFormat(chat, system_prompt, chat_template_kwargs or {})
        load = partial(load_sets, prompt_key=prompt_key, answer_key=answer_key, dataset_config=dataset_config)
        self.tables: dict[str, dict[str, Table]] = {}  # by stage, and then by name
        self.endpoint = train if isinstance(train, Endpoint) else None
        if isinstance(train, Endpoint):
            self.tables["train"] = {}
        elif train is not None:
            self.tables["train"] = load(train, "training", split=train_split)
        if isinstance(val, int | float):
            if not self.tables.get("train"):
                raise InputError("`val` can be a number only if there is a `train` to hold rows out of.")
            self.tables["train"], self.tables["val"] = hold_out(self.tables["train"], val)
        elif val is not None:
            self.tables["val"] = load(val, "validation", split=val_split)
        else:
            hide_val_dataloader(self)
        if test is not None:
            self.tables["test"] = load(test, "test", split=val_split)
        names = {stage: [table.name for table in tables.values()] for stage, tables in self.tables.items()}
        self.arguments = arguments | names
        if isinstance(val, int | float):
            self.arguments["val"] = val
        if sampler is not None:
            self._check_sampler()
        self.prompts: dict[str, list[list[Prompt]]] = {}  # by stage, a list for each set
        self.coordinator: Coordinator | None = None  # from the callback's `setup` on

    def tables_for(self, entry_point: str) -> dict[str, dict[str, Table]]:
        """Those that "fit", "validate", "test" or "predict" reads."""
        needed = {"fit": "train", "validate": "val"}.get(entry_point, self._test_stage)
        if needed not in self.tables:
            raise InputError(
                f"`Trainer.{getattr(entry_point, 'value', entry_point)}` needs the RolloutDataModule's `{needed}`."
            )
        stages = ("train", "val") if entry_point == "fit" else (needed,)
        return {stage: self.tables[stage] for stage in stages if stage in self.tables}

    def tokenize(self, codec: Codec, room: float, entry_point: str = "fit", form: ChatFormat | None = None) -> int:
        """Keeps the prompts of at most `room` tokens, and returns the length of the longest."""
        limit = min(room, self.max_prompt_length or room)
        renderer = Renderer(codec, form or self.format)
        self.prompts = {
            stage: [self._fitting_prompts(name, table, renderer, limit) for name, table in tables.items()]
            for stage, tables in self.tables_for(entry_point).items()
        }
        return max((len(one.token_ids) for sets in self.prompts.values() for own in sets for one in own), default=0)

    def prompts_per_epoch(self) -> int:
        """Once they are tokenised. Without training prompts, those of one step."""
        if self.endpoint:
            return self.endpoint.steps_per_epoch * self.prompts_per_step
        return len(self.prompt_order()) if "train" in self.prompts else self.prompts_per_step

    def prompt_order(self) -> PromptOrder:
        weights = [table.weight for table in self.tables["train"].values()]
        return PromptOrder(self.prompts["train"], weights, self.shuffle)

    def training_digest(self) -> str:
        """Of all that decides, beside the seed, which prompt is at which place."""
        tables = self.tables.get("train", {}).items()
        sets = [
            [name, table.weight, b"".join(prompt_digest(one.columns, table.prompt_key) for one in prompts)]
            for (name, table), prompts in zip(tables, self.prompts.get("train", ()), strict=False)
        ]
        return digest([sets, self.shuffle]).hex()

    @override
    def train_dataloader(self) -> TrainingLoader:
        return TrainingLoader(self._linked_coordinator())

    @override
    def val_dataloader(self) -> EvaluationLoader:
        return self._evaluation_loader("val")

    @override
    def test_dataloader(self) -> EvaluationLoader:
        return self._evaluation_loader(self._test_stage)

    @override
    def predict_dataloader(self) -> EvaluationLoader:
        return self._evaluation_loader(self._test_stage)

    @property
    def _test_stage(self) -> str:
        return "val" if "val" in self.tables and "test" not in self.tables else "test"

    def _evaluation_loader(self, stage: str) -> EvaluationLoader:
        coordinator = self._linked_coordinator()
        # The sets take turns, so that a limit on batches leaves some of each.
        prompts = [prompt for turn in zip_longest(*self.prompts[stage]) for prompt in turn if prompt]
        return EvaluationLoader(coordinator, prompts, self.prompts_per_step)

    def _linked_coordinator(self) -> Coordinator:
        if self.coordinator is None:
            raise InputError("RolloutDataModule needs a RolloutCallback among the Trainer's `callbacks`.")
        return self.coordinator

    def _check_sampler(self) -> None:
        check_sampler(self.sampler)
        if self.endpoint:
            raise InputError("Outside agents choose their own tasks, so an `Endpoint` takes no `sampler`.")
        if not self.shuffle or any(table.weight != 1 for table in self.tables.get("train", {}).values()):
            raise InputError("A `sampler` alone chooses the prompts, so leave out `shuffle` and the sets' `weight`.")

    def _fitting_prompts(self, name: str, table: Table, renderer: Renderer, limit: float) -> list[Prompt]:
        if table.prompt_key is None:
            return [Prompt(index, [], row, (), source=name) for index, row in table.rows.items()]
        encoded = renderer.render_rows(table.rows, table.prompt_key, table.name)
        too_long = {one.index: len(one.token_ids) for one in encoded if len(one.token_ids) > limit}
        settings = "`max_prompt_length`, `max_completion_length`"
        report_too_long(too_long, len(encoded), f"prompts in {table.name}", limit, settings)
        return [replace(prompt, source=name) for prompt in encoded if len(prompt.token_ids) <= limit]
