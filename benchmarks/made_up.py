"""Whole fits on made-up rollouts, in which the trainer has the GPU to itself."""

import gc
import random
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import lightning as L
import torch

from benchmarks.workload import TRAINER
from lightning_rollout import RolloutCallback, RolloutDataModule
from lightning_rollout.engines import Engine
from lightning_rollout.engines.protocols import Placement
from lightning_rollout.records import Completion, Request
from tests import tiny

UPDATES = 2  # the second has the optimizer's state


class Shape(NamedTuple):
    """Of a step's rollout, which has one prompt."""

    prompt_tokens: int
    completion_tokens: int
    samples: int

    def prompt(self) -> list[str]:
        return random.Random(0).choices(tiny.WORDS, k=self.prompt_tokens - 1)  # after a BOS


def completion_ids(number: int, tokens: int) -> list[int]:
    """No two begin alike."""
    words = range(len(tiny.SPECIAL), len(tiny.SPECIAL) + len(tiny.WORDS))
    return [words[number % len(words)], *random.Random(number).choices(words, k=tokens - 2), tiny.EOS]


def by_chance(completion_ids: Sequence[Sequence[int]], **_: Any) -> list[float]:
    """So that every sample has an advantage, and is trained on."""
    return [random.Random(sum(ids)).random() for ids in completion_ids]


class MadeUpEngine(Engine, Placement):
    """It has no process and no weights. Every completion is the longest."""

    name = "made-up"
    overlaps_training = False
    other_engines = range(0)

    def __init__(self) -> None:
        super().__init__(dtype=None, buffer_bytes=1, max_restarts=0, health_timeout=None, start_timeout=None)
        self.version = 0
        self.started = False
        self._requests = 0

    def count(self, world_size: int) -> int:
        return world_size

    def place(self, host: Any, pool: Any, context: Any) -> Placement:
        self.host = host
        self._pool = pool
        self._loop = context.loop
        pool.add({0: self})
        return self

    def own_share(self, places: list[int]) -> list[int]:
        return places

    def start(self, *_: Any, **__: Any) -> None:
        self.started = True

    @contextmanager
    def awake(self) -> Iterator[dict[str, float]]:
        self.version = self.host.version
        self._loop.submit(self._pool.resume([0])).result()
        yield {}
        self._loop.submit(self._pool.pause([0])).result()

    async def generate(self, request: Request, watch: Any = None) -> Completion:
        ids = completion_ids(self._requests, request.sampling.max_tokens)
        self._requests += 1
        return Completion(request.prompt_ids, ids, [0.0] * len(ids), "stop", self.version)

    def interrupt(self) -> None:
        """Its requests end at once."""

    def metrics(self) -> dict[int, dict[str, float]]:
        return {}


class Memory(NamedTuple):
    """In bytes, as torch's allocator counts them."""

    peak: int
    state: int  # weights, gradients and the optimizer's state

    @classmethod
    def so_far(cls, model: torch.nn.Module, optimizer: Any) -> "Memory":
        weights = list(model.parameters())
        gradients = [weight for weight in weights if weight.requires_grad]
        moments = [one for state in optimizer.state.values() for one in state.values() if torch.is_tensor(one)]
        state = sum(tensor.nbytes for tensor in [*weights, *gradients, *moments] if tensor.is_cuda)
        return cls(torch.cuda.max_memory_allocated(), state)


class Watcher(L.Callback):
    memory: Memory
    rollout: RolloutCallback
    largest_tree = 0

    def on_train_start(self, *_: Any) -> None:
        torch.cuda.reset_peak_memory_stats()

    def on_train_batch_end(self, trainer: L.Trainer, module: Any, _: Any, batch: Any, __: int) -> None:
        self.largest_tree = max(self.largest_tree, *(len(microbatch.input_ids) for microbatch in batch))
        self.memory = Memory.so_far(module, trainer.optimizers[0])


def fit(module: L.LightningModule, shape: Shape, max_tokens: int | None = None, **settings: Any) -> Watcher:
    """`settings` are RolloutCallback's."""
    rows = [{"prompt": " ".join(shape.prompt())}] * UPDATES
    data = RolloutDataModule(rows, prompts_per_step=1, max_tokens_per_microbatch=max_tokens, chat=False)
    watcher = Watcher()
    watcher.rollout = RolloutCallback(
        by_chance,
        num_generations=shape.samples,
        max_completion_length=shape.completion_tokens,
        max_logprob_gap=None,
        **{"engine": MadeUpEngine()} | settings,
    )
    with tempfile.TemporaryDirectory() as folder:
        trainer = L.Trainer(callbacks=[watcher.rollout, watcher], max_steps=UPDATES, default_root_dir=folder, **TRAINER)
        trainer.fit(module, datamodule=data)
    return watcher


def clear_the_gpu() -> None:
    """Of an earlier fit, apart from the libraries' workspaces."""
    gc.collect()
    torch.cuda.empty_cache()
    left = torch.cuda.memory_allocated()
    if left > 128 << 20:
        raise RuntimeError(f"An earlier fit still holds {left} bytes.")
