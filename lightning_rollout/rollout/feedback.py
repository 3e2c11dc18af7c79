"""The source of groups that outside agents commit: the endpoint's life in a run, and its place in the store."""

import os
import secrets
import time
import warnings
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.rank_zero import rank_zero_info

from lightning_rollout.endpoint.relay import TICK, Switchboard
from lightning_rollout.endpoint.settings import Endpoint
from lightning_rollout.errors import EngineError, InputError
from lightning_rollout.policy.fingerprint import vocabulary_digest
from lightning_rollout.records import Episode, Group, Prompt
from lightning_rollout.rollout.generation import Generation
from lightning_rollout.rollout.options import RolloutOptions
from lightning_rollout.rollout.schedule import Schedule
from lightning_rollout.rollout.sources import GroupSource, Rollout
from lightning_rollout.rollout.wake import Wake
from lightning_rollout.workflows.chat_completer import ChatCompleter

_SECONDS_A_DAY = 86400


class EndpointSource:
    """Every rank has one. The first one's listens, and gets the groups.

    The server's modules are imported late, since they need the `endpoint` extra.
    """

    may_be_stale = True

    def __init__(self, trainer: Trainer, endpoint: Endpoint, generation: Generation, options: RolloutOptions) -> None:
        from lightning_rollout.endpoint.server import Server

        self._trainer = trainer
        self._endpoint = endpoint
        self._generation = generation
        self._options = options
        self._folder = Path(trainer.log_dir or trainer.default_root_dir).absolute()
        self._server = Server(endpoint) if trainer.is_global_zero else None
        self._recorder: Any = None
        self._switchboard: Any = None
        self._store_id: str | None = None
        self._taken = 0  # the number of the last group that a rollout took

    def take(self, wake: Wake, schedule: Schedule, steps: range) -> Rollout:
        began = time.perf_counter()
        size = schedule.shape.prompts_per_step
        self._start_once(wake)
        stored = self._wait_for_groups(wake, len(steps) * size)
        last = stored[-1].number if stored else 0
        self._store_id, self._taken = wake.ranks.gather((self._store_id, last))[0]
        groups = [self._as_group(one) for one in stored]
        self._add_reference(wake, groups)
        if self._generation.policy.algorithm.compares_samples and any(len(one.episodes) == 1 for one in groups):
            warnings.warn("A task was committed with one episode, which has nothing to be compared with.", stacklevel=1)
        wake.groups += groups
        wake.seconds.update({"generate": time.perf_counter() - began})
        prompts = wake.ranks.gather([group.prompt for group in groups])[0]
        return Rollout(prompts, dict(enumerate(groups)), [size] * len(steps))

    def state_dict(self) -> dict[str, Any]:
        return {"endpoint": {"store": self._store_id, "trained": self._taken, "folder": str(self._folder)}}

    def restored(self, state: dict[str, Any]) -> GroupSource:
        if own := state["endpoint"]:
            self._store_id = own["store"]
            self._taken = own["trained"]
            if Path(own["folder"]).is_dir():
                self._folder = Path(own["folder"])
        return self

    def close(self) -> None:
        if self._recorder:
            self._generation.loop.submit(self._stop()).result()
        if self._server:
            self._server.close()
        self._recorder = None
        self._endpoint.url = None

    def _start_once(self, wake: Wake) -> None:
        generation = self._generation
        if self._switchboard is None:
            other_engines = generation.placement.other_engines
            self._switchboard = Switchboard(wake.ranks, other_engines, generation.loop, generation.pool)
            generation.pool.serves_outside = True
        with wake.ranks.together():
            if self._server and not self._recorder:
                self._start_serving()

    def _wait_for_groups(self, wake: Wake, count: int) -> Any:
        """Meanwhile, the other ranks' engines answer requests that the first rank relays."""
        waiting = {0: self._generation.loop.submit(self._take_from_store(count))} if self._server else {}

        def relay(done: set[int]) -> list[int] | None:
            self._switchboard.exchange()
            return sorted(done) or None

        wake.wait(waiting, relay if self._generation.placement.other_engines else None, TICK)
        return waiting[0].result() if waiting else []

    def _add_reference(self, wake: Wake, groups: list[Group]) -> None:
        loop, collector = self._generation.loop, self._generation.collector
        scoring = [loop.submit(collector.add_reference(group, wake.order.sampling)) for group in groups]
        wake.wait(dict(enumerate(scoring)))

    def _as_group(self, stored: Any) -> Group:
        first_call = stored.episodes[0].turns[0]
        prompt = Prompt(index=stored.number - 1, content=stored.task, columns={}, token_ids=first_call.prompt_ids)
        return Group(prompt, [self._usable(episode) for episode in stored.episodes])

    def _usable(self, episode: Episode) -> Episode:
        """What an earlier run stored is met again at every resume, so it must never end a run."""
        from lightning_rollout.endpoint.schema import MAX_REWARD

        policy = self._generation.policy
        longest = max(len(turn.prompt_ids) + len(turn.token_ids) for turn in episode.turns)
        if episode.reward is None or not abs(episode.reward) <= MAX_REWARD:
            problem = f"its reward is beyond {MAX_REWARD:g}"
        elif policy.context_length and longest > policy.context_length:
            problem = "it is longer than the model's context"
        elif any(turn.images for turn in episode.turns) and not policy.codec.vision:
            problem = "it has images, which the model does not read"
        else:
            return episode
        warnings.warn(f"A stored episode is not trained on, since {problem}.", stacklevel=1)
        return Episode([], episode.text, dict.fromkeys(episode.scores), episode.extras, failure=problem)

    def _start_serving(self) -> None:
        from lightning_rollout.endpoint.recorder import Recorder

        assert self._server is not None
        loop, pool, runner = self._generation.loop, self._generation.pool, self._options.runner
        store = self._open_store()
        self._store_id = store.id
        key, place_of_key = self._key()
        completer = ChatCompleter(runner.renderer, pool.generate, self._options.sampling, runner.context_length)
        retention = self._endpoint.retention_days * _SECONDS_A_DAY
        self._recorder = Recorder(completer, pool, store, key, self._taken, retention)
        loop.call(partial(pool.add, self._switchboard.relays))
        loop.call(partial(self._server.start, self._recorder.app(), self._recorder.caller_for))
        self._endpoint.url = f"{self._server.url}/v1"
        rank_zero_info(f"Agents can call {self._endpoint.url}, with the key in {place_of_key}")

    def _open_store(self) -> Any:
        from lightning_rollout.endpoint.store import Store

        url = self._endpoint.store or os.environ.get("ROLLOUT_STORE")
        if not url:
            url = f"sqlite:///{self._private_file('experiences.sqlite')}"
        store = Store(url, vocabulary_digest(self._generation.policy.codec.tokenizer), self._trainer.global_step)
        if self._store_id not in (None, store.id):
            store.close()
            raise InputError("The checkpoint is from a run with another store. Set the endpoint's `store` to that.")
        return store

    async def _take_from_store(self, count: int) -> Any:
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
        """The API key, and where a user finds it."""
        if self._endpoint.api_key:
            return self._endpoint.api_key.strip(), "`api_key`"
        if key := os.environ.get("ROLLOUT_API_KEY", "").strip():
            return key, "ROLLOUT_API_KEY"
        file = self._private_file("api_key")
        if not file.read_text().strip():
            file.write_text(secrets.token_urlsafe(32))
        return file.read_text().strip(), str(file)

    def _private_file(self, name: str) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        file = self._folder / name
        file.touch(0o600)
        return file
