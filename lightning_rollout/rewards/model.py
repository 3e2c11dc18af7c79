"""A Hugging Face sequence classifier as a reward."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from lightning_rollout.chat.codec import encode_rendered
from lightning_rollout.chat.formats import THINK_TAGS, content_with_calls
from lightning_rollout.chat.messages import read_messages, text_of, thinking_of
from lightning_rollout.chat.template import ChatTemplate
from lightning_rollout.errors import InputError
from lightning_rollout.records import Messages, Schema


class RewardModel:
    """A reward that scores each conversation with a Hugging Face sequence classifier.

    It reads the conversation in its own chat template, and loses the beginning of one that is too long for it.

    Args:
        name: A hub name or a folder.
        label: For a model with several labels, the one whose probability is the reward. With two, by default the
            second. A model with one output gives that, unchanged.
        with_prompt: Whether it reads the prompt, or only the completion.
        batch_size: Texts in one pass.

    Example::

        sentiment = RewardModel("distilbert/distilbert-base-uncased-finetuned-sst-2-english", label="POSITIVE")
        rollout = RolloutCallback(reward_funcs=sentiment)
    """

    reads_conversation = True

    def __init__(
        self, name: str | os.PathLike[str], label: str | None = None, with_prompt: bool = True, batch_size: int = 8
    ) -> None:
        self.name = os.fspath(name)
        self.with_prompt = with_prompt
        self.batch_size = batch_size
        self.__name__ = Path(name).name
        try:
            config = AutoConfig.from_pretrained(self.name)
            self._tokenizer = AutoTokenizer.from_pretrained(self.name, truncation_side="left", padding_side="right")
        except (OSError, ValueError) as error:
            raise InputError(f"The reward model {self.name!r} could not be loaded: {error}") from error
        if not any("ForSequenceClassification" in kind for kind in config.architectures or ()):
            raise InputError(f"{self.name!r} is a {config.architectures}, and a reward model is a sequence classifier.")
        labels = [config.id2label[place] for place in range(config.num_labels)]
        if label not in labels and (label is not None or len(labels) > 2):
            raise InputError(f"The reward model's `label` must be one of {labels}, not {label!r}.")
        self._label = labels.index(label) if label else len(labels) - 1
        # A decoder finds each text's end by the padding token, so only its own may be used.
        pad = self._tokenizer.pad_token_id
        if pad is None or pad != getattr(config, "pad_token_id", None):
            self.batch_size = 1

    @cached_property
    def model(self) -> Any:
        """The classifier, which is loaded on first use."""
        model = AutoModelForSequenceClassification.from_pretrained(self.name, use_kernels=False)
        return model.eval().requires_grad_(False)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._tokenizer)

    @cached_property
    def _max_length(self) -> int:
        positions = getattr(self.model.config.get_text_config(), "max_position_embeddings", None) or 0
        table = getattr(getattr(self.model.base_model, "embeddings", None), "position_embeddings", None)
        padding = getattr(table, "padding_idx", None)
        if padding is not None:  # RoBERTa counts positions from there
            positions -= padding + 1
        return int(min(self._tokenizer.model_max_length, positions if positions > 0 else 1 << 20))

    @torch.no_grad()
    def __call__(
        self,
        prompts: list[str | Messages],
        completions: list[str | Messages],
        tools: list[Sequence[Schema]] | None = None,
    ) -> list[float]:
        conversations = zip(prompts, completions, tools or [()] * len(prompts), strict=True)
        encoded = [self._encode(prompt, completion, schemas) for prompt, completion, schemas in conversations]
        scores: list[float] = []
        for start in range(0, len(encoded), self.batch_size):
            texts = encoded[start : start + self.batch_size]
            batch = self._tokenizer.pad(texts, padding=self.batch_size > 1, return_tensors="pt")
            logits = self.model(**batch.to(self.model.device)).logits.float()
            values = logits if logits.shape[1] == 1 else logits.softmax(dim=1)
            scores += values[:, self._label].tolist()
        return scores

    def _encode(self, prompt: Any, completion: Any, tools: Sequence[Schema]) -> Any:
        tokenizer = self._tokenizer
        said = prompt + completion if self.with_prompt else completion
        is_chat = not isinstance(said, str)
        if is_chat:
            said = [message | {"content": text_of(message["content"])} for message in read_messages(said)]
        if is_chat and tokenizer.chat_template:
            text = self._template.render(said, tools if self.with_prompt else (), finished=True)
            ids = encode_rendered(tokenizer, [text])[0].tolist()
            # Cut from the beginning, but after a BOS: the model has never seen a text without it.
            start = 1 if ids[:1] == [tokenizer.bos_token_id] else 0
            surplus = max(0, len(ids) - self._max_length)
            del ids[start : start + surplus]
            return {"input_ids": ids, "attention_mask": [1] * len(ids)}
        text = said
        if is_chat:
            text = "\n".join(THINK_TAGS.write(thinking_of(message)) + content_with_calls(message) for message in said)
        options = {"split_special_tokens": is_chat, "truncation": True, "max_length": self._max_length}
        # A text with no tokens at all cannot go through a model.
        return tokenizer(text or tokenizer.eos_token or "", **options)
