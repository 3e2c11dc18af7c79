"""Training on what outside agents commit: the endpoint's life in a run, and its place in the store."""

import os
import secrets
import warnings
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.rank_zero import rank_zero_info

from lightning_rollout.endpoint.relay import TICK, Switchboard
from lightning_rollout.endpoint.settings import Endpoint
from lightning_rollout.errors import EngineError, InputError
from lightning_rollout.policy.fingerprint import vocabulary_digest
from lightning_rollout.records import Episode, Group, Prompt, Sampling
from lightning_rollout.rollout.coordinator import Generation
from lightning_rollout.strategies.kinds import world
from lightning_rollout.workflows.chat_completer import ChatCompleter


class Serving:
    """Every rank has one, and the first one's listens."""

    def __init__(self, trainer: Trainer, endpoint: Endpoint, generation: Generation, sampling: Sampling) -> None:
        from lightning_rollout.endpoint.server import Server

        self._trainer, self._endpoint, self._generation, self._sampling = trainer, endpoint, generation, sampling
        self._folder = Path(trainer.log_dir or trainer.default_root_dir).absolute()
        self._server = Server(endpoint) if trainer.is_global_zero else None
        self._recorder: Any = None
        self._switchboard: Any = None
        self._store_id: str | None = None
        self._trained = self._taken = 0  # the last group before, and in, the latest rollout
        self._taken_at_step = -1

    def take(self, count: int) -> list[Group]:
        """All ranks call it while their engines are awake, and the first gets the groups."""
        generation, ranks = self._generation, world(self._trainer)
        loop, others = generation.loop, generation.engines.other_engines
        self._switchboard = self._switchboard or Switchboard(ranks, others, loop, generation.pool)
        generation.pool.serves_outside = True
        with ranks.together():
            if self._server and not self._recorder:
                self._start()
        waiting = {0: loop.submit(self._wait_for(count))} if self._server else {}

        def relay(done: set[int]) -> list[int] | None:
            self._switchboard.exchange()
            return sorted(done) or None

        generation.wait(waiting, relay if others else None, TICK)
        stored = waiting[0].result() if waiting else []
        self._trained, self._taken_at_step = self._taken, self._trainer.global_step
        self._store_id, self._taken = ranks.gather((self._store_id, stored[-1].number if stored else 0))[0]
        groups = [
            Group(
                Prompt(one.number - 1, one.task, {}, one.episodes[0].turns[0].prompt_ids),
                list(map(self._usable, one.episodes)),
            )
            for one in stored
        ]
        completing = (generation.collector.complete(group, self._sampling) for group in groups)
        generation.wait(dict(enumerate(map(loop.submit, completing))))
        if generation.policy.algorithm.compares_samples and any(len(group.episodes) == 1 for group in groups):
            warnings.warn("A task was committed with one episode, which has nothing to be compared with.", stacklevel=1)
        return groups

    def close(self) -> None:
        if self._recorder:
            self._generation.loop.submit(self._stop()).result()
        if self._server:
            self._server.close()
        self._recorder = self._endpoint.url = None

    def state_dict(self) -> dict[str, Any]:
        """Groups count as trained once the optimizer has stepped on them."""
        trained = self._taken if self._trainer.global_step > self._taken_at_step else self._trained
        return {"store": self._store_id, "trained": trained, "folder": str(self._folder)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._store_id, self._taken = state["store"], state["trained"]
        if Path(state["folder"]).is_dir():
            self._folder = Path(state["folder"])

    def _usable(self, episode: Episode) -> Episode:
        """What an earlier run stored is met again at every resume, so it must never end a run."""
        from lightning_rollout.endpoint.schema import MAX_REWARD

        policy, turns = self._generation.policy, episode.turns
        longest = max(len(turn.prompt_ids) + len(turn.token_ids) for turn in turns)
        if episode.reward is None or not abs(episode.reward) <= MAX_REWARD:
            problem = f"its reward is beyond {MAX_REWARD:g}"
        elif longest > (policy.context_length or longest):
            problem = "it is longer than the model's context"
        elif any(turn.images for turn in turns) and not policy.codec.vision:
            problem = "it has images, which the model does not read"
        else:
            return episode
        warnings.warn(f"A stored episode is not trained on, since {problem}.", stacklevel=1)
        return Episode([], episode.text, dict.fromkeys(episode.scores), episode.extras, failure=problem)

    def _start(self) -> None:
        from lightning_rollout.endpoint.recorder import Recorder
        from lightning_rollout.endpoint.store import Store

        endpoint, generation, server = self._endpoint, self._generation, self._server
        assert server is not None
        codec, pool = generation.policy.codec, generation.pool
        url = endpoint.store or os.environ.get("ROLLOUT_STORE") or f"sqlite:///{self._private('experiences.sqlite')}"
        with ExitStack() as on_error:
            store = Store(url, vocabulary_digest(codec.tokenizer), self._trainer.global_step)
            on_error.callback(store.close)
            if self._store_id not in (None, store.id):
                raise InputError("The checkpoint is from a run with another store. Set the endpoint's `store` to that.")
            on_error.pop_all()
        self._store_id, (key, source) = store.id, self._key()
        completer = ChatCompleter(
            generation.runner.renderer, pool.generate, self._sampling, generation.runner.context_length
        )
        self._recorder = Recorder(completer, pool, store, key, self._taken, endpoint.retention_days * 86400)
        generation.loop.call(partial(pool.add, self._switchboard.relays))
        generation.loop.call(partial(server.start, self._recorder.app(), self._recorder.caller_for))
        endpoint.url = f"{server.url}/v1"
        rank_zero_info(f"Agents can call {endpoint.url}, with the key in {source}")

    async def _wait_for(self, count: int) -> Any:
        pool, relays = self._generation.pool, self._switchboard.relays
        for relay in relays.values():
            relay.version = self._trainer.global_step
        await pool.resume(relays)
        groups = await self._recorder.take(count)
        await pool.pause(relays)
        return groups

    async def _stop(self) -> None:
        assert self._server is not None
        self._generation.pool.fail(EngineError("The run has ended."))
        await self._server.stop()
        await self._recorder.close()

    def _key(self) -> tuple[str, str]:
        """And where to find it."""
        if self._endpoint.api_key:
            return self._endpoint.api_key.strip(), "`api_key`"
        if key := os.environ.get("ROLLOUT_API_KEY", "").strip():
            return key, "ROLLOUT_API_KEY"
        file = self._private("api_key")
        if not file.read_text().strip():
            file.write_text(secrets.token_urlsafe(32))
        return file.read_text().strip(), str(file)

    def _private(self, name: str) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        (file := self._folder / name).touch(0o600)
        return file
