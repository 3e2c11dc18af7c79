"""A Hugging Face sequence classifier as a reward."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from lightning_rollout.errors import InputError
from lightning_rollout.records import Messages


class RewardModel:
    """It reads the text with its own tokenizer, and loses the beginning of one that is too long for it.

    Args:
        name: A hub name or a folder.
        label: For a model with several labels, the one whose probability is the reward. With two, by default the
            second. A model with one output gives that, unchanged.
        with_prompt: Whether it reads the prompt, or only the completion.
        batch_size: Texts in one pass.
    """

    def __init__(
        self, name: str | os.PathLike[str], label: str | None = None, with_prompt: bool = True, batch_size: int = 8
    ) -> None:
        self.name, self.with_prompt, self.batch_size = os.fspath(name), with_prompt, batch_size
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
        self._max_length = min(self._tokenizer.model_max_length, getattr(config, "max_position_embeddings", 1 << 20))
        # A decoder finds each text's end by the padding token, so only its own may be used.
        pad = self._tokenizer.pad_token_id
        if pad is None or pad != getattr(config, "pad_token_id", None):
            self.batch_size = 1

    @cached_property
    def model(self) -> Any:
        return AutoModelForSequenceClassification.from_pretrained(self.name).eval().requires_grad_(False)

    @torch.no_grad()
    def __call__(self, prompts: list[str | Messages], completions: list[str | Messages]) -> list[float]:
        encoded, scores = [self._encode(*pair) for pair in zip(prompts, completions, strict=True)], []
        for start in range(0, len(encoded), self.batch_size):
            batch = self._tokenizer.pad(
                encoded[start : start + self.batch_size], self.batch_size > 1, return_tensors="pt"
            )
            logits = self.model(**batch.to(self.model.device)).logits.float()
            scores += (logits if logits.shape[1] == 1 else logits.softmax(dim=1))[:, self._label].tolist()
        return scores

    def _encode(self, prompt: Any, completion: Any) -> Any:
        content = prompt + completion if self.with_prompt else completion
        templated = not isinstance(content, str) and bool(self._tokenizer.chat_template)
        if templated:
            content = self._tokenizer.apply_chat_template(content, tokenize=False)
        elif not isinstance(content, str):
            content = "\n".join(str(message["content"]) for message in content)
        # A text with no tokens at all cannot go through a model.
        content = content or self._tokenizer.eos_token or ""
        return self._tokenizer(content, add_special_tokens=not templated, truncation=True, max_length=self._max_length)
