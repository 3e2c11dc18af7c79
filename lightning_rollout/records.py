"""The records that flow from the prompt file to the loss."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_rollout.errors import InputError, require_count

Message = dict[str, Any]
Messages = list[Message]
Schema = dict[str, Any]  # of a tool: {"type": "function", "function": {"name", "description", "parameters"}}
WORKFLOW_SCORE = "workflow"  # the name of the reward that a workflow gives
NO_ENGINE = -1  # sampled the filler that evens out ranks


def derive_seed(*key: object) -> int:
    return int.from_bytes(blake2b(repr(key).encode(), digest_size=7).digest())


def as_json(messages: Any) -> str:
    """For people to read: an image appears as its type."""
    return json.dumps(messages, ensure_ascii=False, default=lambda value: f"<{type(value).__name__}>")


@dataclass(frozen=True)
class Sampling:
    """The distribution that tokens are drawn from, and where a completion ends.

    Args:
        max_tokens: The most that one completion may have.
        temperature: 0 is greedy.
        top_p: Keeps the likeliest tokens that together have this probability. 1 is off.
        top_k: Keeps so many of the likeliest tokens. 0 is off.
        stop_ids: A completion ends with the first of these that is sampled.

    Example::

        sampling = Sampling(max_tokens=64, temperature=0.7, stop_ids=(tokenizer.eos_token_id,))
    """

    max_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    stop_ids: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        require_count("max_completion_length", self.max_tokens)
        require_count("top_k", self.top_k, minimum=0)
        # vLLM refuses larger ones, and raises smaller ones to 0.01, which the trainer would not know.
        if not (self.temperature == 0 or 0.01 <= self.temperature <= 2):
            raise InputError(f"`temperature` must be 0 (greedy) or from 0.01 to 2, not {self.temperature!r}.")
        if not 0 < self.top_p <= 1:
            raise InputError(f"`top_p` must be above 0 and at most 1, not {self.top_p!r}.")

    def untruncated(self) -> "Sampling":
        """Without top-k and top-p, as a reference scores tokens."""
        return replace(self, top_k=0, top_p=1.0)

    def plain(self) -> "Sampling":
        """The model's own distribution, under which supervised tokens are scored."""
        return replace(self.untruncated(), temperature=1.0)


@dataclass(frozen=True)
class Images:
    """Those of a prompt, in order."""

    files: tuple[bytes | str, ...]  # the bytes of each file, or its path
    compact_ids: Sequence[int]  # the prompt with one token in place of each image
    tokens_after: int  # the last image

    @cached_property
    def digest(self) -> int:
        """Above 0, and the same in every process."""
        parts = (blake2b(file.encode() if isinstance(file, str) else file).digest() for file in self.files)
        return 1 + int.from_bytes(blake2b(b"".join(parts), digest_size=16).digest())


@dataclass(frozen=True, slots=True)
class Request:
    """What an engine is asked for: one completion of one prompt.

    Args:
        prompt_ids: The prompt's tokens, with any chat template already applied.
        sampling: How the completion is drawn.
        seed: Equal requests under equal weights draw the same tokens.
        images: Those that the prompt's image tokens stand for.

    Example::

        completion = await engine.generate(Request(tokenizer.encode("2 + 2 ="), Sampling(16), seed=0))
    """

    prompt_ids: Sequence[int]
    sampling: Sampling
    seed: int
    images: Images | None = None


@dataclass(frozen=True, slots=True)
class Prompt:
    index: int  # row in its data set, from 0
    content: str | Messages  # as the data set gave it
    columns: dict[str, Any]  # the whole row, for the rewards
    token_ids: Sequence[int]
    epoch: int = 0
    source: str = ""  # its data set's name, if there are several
    images: Images | None = None
    messages: Messages | None = None  # as the model reads them, with the system prompt; None for plain text
    tools: Sequence[Schema] = ()  # from the row
    ending: str = ""  # of its text, by which a reply is parsed

    @property
    def text(self) -> str:
        """For tables. A chat is JSON."""
        return self.content if isinstance(self.content, str) else as_json(self.content)


@dataclass(frozen=True, slots=True)
class Completion:
    """One call to an engine."""

    prompt_ids: Sequence[int]
    token_ids: list[int]  # ends with the stop token, if one was sampled
    logprobs: list[float]  # one per sampled token, under the distribution it was drawn from
    finish_reason: str  # the engine's: "stop" or "length", or "abort" if it was interrupted
    version: int  # optimizer steps behind the weights that sampled it
    routed_experts: np.ndarray | None = None  # [tokens but the last, depth, k], prompt included, if recorded
    engine: int = 0  # which of the run's engines sampled it
    images: Images | None = None
    ref_logprobs: list[float] | None = None  # from a reference that is not in the trainer
    resumed: tuple[tuple[int, int], ...] = ()  # from which token on, which later version sampled

    @property
    def token_versions(self) -> np.ndarray:
        versions = np.full(len(self.token_ids), self.version)
        for start, version in self.resumed:
            versions[start:] = version
        return versions


class Verbatim(NamedTuple):
    """A reply with `<think>` tags, to the character."""

    prefilled: str  # the opening tag, if the prompt ended with it
    text: str


@dataclass(slots=True)
class Episode:
    """What was sampled, said and scored. Every kind of reward reads its own view of this: see rewards/views.py."""

    turns: list[Completion]  # none, if a workflow ended before it generated
    text: str  # of the last reply, with its thinking
    scores: dict[str, float | None] = field(default_factory=dict)  # by reward name; None: does not apply
    extras: dict[str, Any] = field(default_factory=dict)  # columns that the rewards logged
    reward: float | None = None  # weighted sum; None: unscored
    advantage: float = 0.0
    messages: Messages | None = None  # what followed the prompt, with thinking, content and tool calls apart
    step_rewards: dict[int, float] = field(default_factory=dict)  # by turn; they are also part of `scores`
    cut_short: bool = False  # by a limit on turns or on the context
    failure: str | None = None  # why a workflow did not finish
    environment: Any = None  # until the rewards have seen it
    prompt: str | Messages | None = None  # what `messages` follow, if a workflow chose that
    observation: Any = None  # what an environment added to the row's prompt
    tools: Sequence[Schema] = ()  # that the model was offered
    verbatim: dict[int, Verbatim] = field(default_factory=dict)  # by place in `messages`
    gaps: dict[int, Sequence[int]] = field(default_factory=dict)  # by turn: the ids since the reply before it
    response: str | None = None  # `response_ids` without special tokens, unless that is `text`
    trl_thinking_key: str | None = None  # where TRL would put the thinking; None: in the content
    main_reward: str | None = None  # the name of the score that says whether it succeeded; None: their sum

    @property
    def outcome(self) -> float | None:
        """What pass@k and dynamic sampling go by."""
        return self.reward if self.main_reward is None else self.scores.get(self.main_reward)

    @property
    def finish_reason(self) -> str:
        if self.failure is not None:
            return "error"
        if self.cut_short:
            return "length"
        return self.turns[-1].finish_reason if self.turns else "stop"

    @property
    def token_ids(self) -> list[int]:
        return [token for turn in self.turns for token in turn.token_ids]

    @property
    def response_ids(self) -> list[int]:
        """The sampled ids, with what tools and users said between the turns."""
        ids: list[int] = []
        for place, turn in enumerate(self.turns):
            ids += self.gaps.get(place, ())
            ids += turn.token_ids
        return ids

    @property
    def num_tokens(self) -> int:
        return sum(len(turn.token_ids) for turn in self.turns)


@dataclass(slots=True)
class Group:
    """The episodes that were sampled for one prompt, whose rewards are compared with each other.

    Args:
        prompt: With its row of the data set in `prompt.columns`.
        episodes: Each has its `text`, `scores`, `reward` and `advantage`.
        metrics: What the rewards logged, by name.

    Example::

        for group in batch.groups:
            print(group.prompt.text, [episode.reward for episode in group.episodes])
    """

    prompt: Prompt
    episodes: list[Episode]
    metrics: dict[str, list[float]] = field(default_factory=dict)

    @property
    def varies(self) -> bool:
        """Whether the scored episodes' rewards differ."""
        return len({episode.reward for episode in self.episodes} - {None}) > 1

    @property
    def outcome_varies(self) -> bool:
        """The same for the main reward alone."""
        outcomes = {episode.outcome for episode in self.episodes if episode.reward is not None}
        return len(outcomes - {None}) > 1


@dataclass(frozen=True, slots=True)
class SupervisedRow:
    """A row whose replies are given. Each stands as the call that would have sampled it, without logprobs."""

    turns: Sequence[Completion]
    weight: float  # of the supervised loss

    @property
    def num_tokens(self) -> int:
        return sum(len(turn.token_ids) for turn in self.turns)


class Chunking(NamedTuple):
    """How the layers take a micro-batch that they cannot hold at once."""

    tokens: int  # in a chunk, for each rank
    offload: bool = False  # what they keep waits in host memory
    ranks: int = 1  # neighbours, which all hold the micro-batch and share each chunk


@dataclass
class MicroBatch:
    """A forest of token trees in depth-first order: n tokens go in, and m sampled tokens are predicted."""

    input_ids: Tensor  # [n]
    position_ids: Tensor  # [n] depth in the tree
    subtree_ends: Tensor  # [n] token j is visible to token i when j <= i < subtree_ends[j]
    source_index: Tensor  # [m] the input token that each sampled token follows
    target_ids: Tensor  # [m]
    sample_index: Tensor  # [m] which completion of this micro-batch, from 0
    sample_ids: Tensor  # [completions] their numbers in the rollout, or -1
    engine_index: Tensor  # [m] which engine sampled it
    sampling_logprobs: Tensor  # [m] fp32, from the engine
    rewards: Tensor  # [m] fp32; the episode's is at its last token
    advantages: Tensor  # [m] fp32
    loss_weights: Tensor  # [m] fp32; sums weighted by these add up to the update's loss. 0 masks a token.
    sampling: Sampling
    routed_experts: Tensor | None = None  # [n, depth, k] for a mixture of experts to follow
    versions: Tensor | None = None  # [m] optimizer steps behind the weights that sampled it
    staleness: Tensor | None = None  # [m] optimizer steps between those and this batch's making
    images: list[bytes | str] = field(default_factory=list)  # in the order of their tokens
    # The model's arguments for them, which stay on the CPU. A number stands for a mask of the tokens with that id.
    vision: dict[str, Tensor | int] = field(default_factory=dict)
    # [m] each, from the time of sampling, where the algorithm needs them.
    old_logprobs: Tensor | None = None
    ref_logprobs: Tensor | None = None
    values: Tensor | None = None
    returns: Tensor | None = None
    kl_coef: float = 0.0
    # Left by `token_logprobs` calls with gradients: the first one's logprobs, and the latest one's entropy.
    logprobs: Tensor | None = None  # [m]
    entropy: Tensor | None = None  # [m], with its gradient
    router_loss: Tensor | None = None  # [m] the first one's, of each token's sequence, until it joins the loss
    metrics: dict[str, Tensor] = field(default_factory=dict)  # [m] each, to be logged as means over tokens
    padded_shape: tuple[int, int] | None = None  # `measure_paths`, from before a move to a GPU would make it a sync
    host_depths: np.ndarray | None = None  # [n] `position_ids`, kept for the same reason
    host_ids: np.ndarray | None = None  # [n] `input_ids`, likewise
    chunking: Chunking | None = None  # None: all tokens at once
    # The s tokens of supervised rows, if there are any. They are in the trees, and in none of the [m] tensors.
    supervised_source_index: Tensor | None = None  # [s]
    supervised_target_ids: Tensor | None = None  # [s]
    supervised_weights: Tensor | None = None  # [s] fp32, as `loss_weights`
    supervised_logprobs: Tensor | None = None  # [s] left by the first `token_logprobs` call with gradients
    supervised_loss_added: bool = False  # by `accumulate_gradients`

    def measure_paths(self) -> tuple[int, int]:
        """How many paths lead through the trees, and the tokens in the longest."""
        ends = self.subtree_ends
        is_leaf = ends == torch.arange(1, len(ends) + 1, device=ends.device)
        return int(is_leaf.sum()), int(self.position_ids.max()) + 1

    def depths_on_host(self) -> np.ndarray:
        """`position_ids`, which in depth-first order tell the trees' whole shape."""
        return self.position_ids.cpu().numpy() if self.host_depths is None else self.host_depths

    def ids_on_host(self) -> np.ndarray:
        return self.input_ids.cpu().numpy() if self.host_ids is None else self.host_ids

    def to(self, device: torch.device | str) -> "MicroBatch":
        to_gpu = torch.device(device).type == "cuda"
        tensors = {name: value for name, value in vars(self).items() if torch.is_tensor(value)}
        moved: dict[str, Any] = {name: value.to(device, non_blocking=to_gpu) for name, value in tensors.items()}
        shape = self.padded_shape
        if shape is None and to_gpu:
            shape = self.measure_paths()
        depths = self.depths_on_host() if to_gpu else None
        ids = self.ids_on_host() if to_gpu else None
        return replace(self, **moved, metrics={}, padded_shape=shape, host_depths=depths, host_ids=ids)


class ExperienceBatch:
    """What `training_step` receives. Iterate over it for the micro-batches.

    Not a dataclass, because Lightning would look inside one and cast its fp32 tensors to half precision.
    """

    def __init__(self, groups: list[Group], microbatches: Sequence[MicroBatch] = (), repeated: bool = False) -> None:
        self.repeated = repeated  # an earlier update has trained on it
        self.groups = groups
        self.microbatches = list(microbatches)

    def __iter__(self) -> Iterator[MicroBatch]:
        return iter(self.microbatches)

    def to(self, device: torch.device | str) -> "ExperienceBatch":
        return ExperienceBatch(self.groups, [microbatch.to(device) for microbatch in self], self.repeated)
