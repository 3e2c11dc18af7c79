"""The database of calls, rewards and committed groups. docs/endpoint.md describes its format."""

import base64
import json
import math
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
import sqlalchemy as sql
from sqlalchemy import BigInteger, Column, Double, Integer, String, Table, Text

from lightning_rollout.endpoint.guard import Refusal
from lightning_rollout.errors import InputError, StoreError
from lightning_rollout.records import Completion, Episode, Images

FORMAT_VERSION = 1

_SCHEMA = sql.MetaData()
_FACTS = Table("rollout_facts", _SCHEMA, Column("name", String(32), primary_key=True), Column("value", Text))
_CALLS = Table(
    "rollout_calls",
    _SCHEMA,
    Column("id", String(64), primary_key=True),
    Column("made_at", Double, index=True),
    Column("content", Text),
    Column("episode", BigInteger, index=True),
    Column("turn", Integer),
)
_EPISODES = Table(
    "rollout_episodes",
    _SCHEMA,
    Column("id", BigInteger, primary_key=True, autoincrement=False),
    Column("task", Text),
    Column("run", Text),
    Column("reward", Double),
    Column("group_id", BigInteger, index=True),
    Column("taken_at", Double, index=True),
)
_COUNTERS = ("calls", "episodes", "groups")  # totals that include what was pruned, so that no number is given twice


class StoredGroup(NamedTuple):
    number: int  # from 1, in the order of commits
    task: str
    episodes: list[Episode]


class Store:
    """The endpoint's database. Feedback makes an episode of calls, and a commit makes a group of episodes.

    Use it from one thread at a time. A change is on disk when its method returns. The run that opened the database
    last owns it, and an earlier run's next use raises `StoreError`.

    Args:
        url: An SQLAlchemy URL.
        vocabulary: Identifies the tokenizer. A store that was made with another is refused.
        step: If given, the calls that are already stored count as sampled before this step.
    """

    def __init__(self, url: str, vocabulary: str, step: int | None = None) -> None:
        self._step = step
        try:
            self._engine = sql.create_engine(url, pool_pre_ping=True, hide_parameters=True)
        except (sql.exc.ArgumentError, ImportError) as error:
            raise InputError(f"The endpoint's `store` must be an SQLAlchemy URL with its driver: {error}") from error
        self._name = self._engine.url.render_as_string().partition("?")[0]
        self._owner = secrets.token_hex(8)
        with self._transaction(owned=False) as database:
            if self._engine.dialect.name == "sqlite":
                database.exec_driver_sql("PRAGMA journal_mode=WAL")
            _FACTS.create(database, checkfirst=True)
            facts = dict(database.execute(_FACTS.select()).tuples().all())
            if int(facts.get("format", FORMAT_VERSION)) > FORMAT_VERSION:
                raise InputError(f"{self._name} has format {facts['format']}: upgrade lightning-rollout to open it.")
            if facts.get("vocabulary", vocabulary) != vocabulary:
                raise InputError(f"{self._name} holds the tokens of a model with another tokenizer. Use a new store.")
            _SCHEMA.create_all(database)
            if not facts:
                facts = {"format": FORMAT_VERSION, "id": secrets.token_hex(8), "vocabulary": vocabulary, "owner": ""}
                facts |= dict.fromkeys(_COUNTERS, 0)
                database.execute(_FACTS.insert(), [{"name": name, "value": str(one)} for name, one in facts.items()])
            _set(database, "owner", self._owner)
            self._last_earlier_call: float = database.scalar(sql.select(sql.func.max(_CALLS.c.made_at))) or 0.0
        self.id: str = facts["id"]

    def add_calls(self, calls: Sequence[tuple[str, Completion, str]]) -> None:
        """Stores calls, each given as its id, its completion and its text."""
        # An earlier run's clock may have been ahead, and `take` tells its calls from ours by their time.
        now = max(time.time(), math.nextafter(self._last_earlier_call, math.inf))
        rows = [
            {"id": call_id, "made_at": now, "content": _dump(completion, text)} for call_id, completion, text in calls
        ]
        with self._transaction() as database:
            database.execute(_CALLS.insert(), rows)
            _count(database, "calls", len(rows))

    def add_feedback(self, reward: float, call_ids: list[str], task: str, run: str) -> None:
        """Makes one episode of those calls. If any is unknown or already rewarded, nothing changes."""
        with self._transaction() as database:
            plausible = [name for name in call_ids if name.isascii() and name.isprintable()]
            query = sql.select(_CALLS.c.id, _CALLS.c.episode).where(_CALLS.c.id.in_(plausible))
            found = dict(database.execute(query).tuples().all())
            unknown = [name for name in call_ids if name not in found]
            if unknown:
                hint = "With n above 1, a choice's id is '<id>:<index>'."
                raise Refusal(404, f"No call is known as {unknown!r:.2000}. {hint}", "unknown_msg_ids", "msg_ids")
            repeated = [name for name, times in Counter(call_ids).items() if times > 1 or found[name]]
            if repeated:
                raise Refusal(409, f"{repeated} would be rewarded twice.", "repeated_msg_ids", "msg_ids")
            number = _count(database, "episodes", 1)
            # As JSON, since PostgreSQL's text cannot hold every character.
            row = {"id": number, "task": json.dumps(task), "run": json.dumps(run), "reward": reward}
            database.execute(_EPISODES.insert(), row)
            claim = _CALLS.update().where(_CALLS.c.id == sql.bindparam("call")).values(episode=number)
            database.execute(claim, [{"call": name, "turn": turn} for turn, name in enumerate(call_ids)])

    def commit(self, tasks: list[str] | None) -> list[int]:
        """Makes a group of each task's waiting episodes, and returns their sizes."""
        with self._transaction() as database:
            query = sql.select(_EPISODES.c.id, _EPISODES.c.task).where(_EPISODES.c.group_id.is_(None))
            if tasks is not None:
                query = query.where(_EPISODES.c.task.in_(list(map(json.dumps, tasks))))
            groups: dict[str, list[int]] = defaultdict(list)
            for number, task in database.execute(query.order_by(_EPISODES.c.id)):
                groups[task].append(number)
            unknown = [task for task in tasks or () if json.dumps(task) not in groups]
            if unknown:
                raise Refusal(404, f"No feedback is waiting for {unknown!r:.2000}.", "unknown_task_ids", "task_ids")
            if groups:
                last_group = _count(database, "groups", len(groups))
                rows = [
                    {"episode": episode, "group_id": group_id}
                    for group_id, episodes in enumerate(groups.values(), start=last_group - len(groups) + 1)
                    for episode in episodes
                ]
                database.execute(_EPISODES.update().where(_EPISODES.c.id == sql.bindparam("episode")), rows)
        return list(map(len, groups.values()))

    def take(self, after: int, count: int) -> list[StoredGroup]:
        """The `count` groups after the number `after`, or none if there are fewer.

        They stay in the store, for a run that resumes from an earlier checkpoint.
        """
        with self._transaction() as database:
            waiting = sql.select(_EPISODES.c.group_id).where(_EPISODES.c.group_id > after).distinct()
            numbers = database.scalars(waiting.order_by(_EPISODES.c.group_id).limit(count)).all()
            if len(numbers) < count:
                return []
            chosen = _EPISODES.c.group_id.between(numbers[0], numbers[-1])
            database.execute(_EPISODES.update().where(chosen).values(taken_at=time.time()))
            query = sql.select(_EPISODES, _CALLS.c.content, _CALLS.c.made_at)
            query = query.join(_CALLS, _CALLS.c.episode == _EPISODES.c.id)
            groups: dict[int, StoredGroup] = {}
            episodes: dict[int, Episode] = {}
            for row in database.execute(query.where(chosen).order_by(_EPISODES.c.id, _CALLS.c.turn)):
                if row.id not in episodes:
                    episodes[row.id] = Episode(
                        turns=[],
                        text="",
                        scores={"feedback": row.reward},
                        extras={"run_id": json.loads(row.run)},
                        reward=row.reward,
                    )
                    group = groups.setdefault(row.group_id, StoredGroup(row.group_id, json.loads(row.task), []))
                    group.episodes.append(episodes[row.id])
                turn, text = _load(row.content)
                if self._step is not None and row.made_at <= self._last_earlier_call:
                    turn = _from_before(turn, self._step)
                episodes[row.id].turns.append(turn)
                episodes[row.id].text = text
        return [groups[number] for number in numbers]

    def counts(self, after: int) -> dict[str, int]:
        """The store's figures for /metrics. `after` is the number of the last group that was taken."""
        is_ready = _EPISODES.c.group_id > after
        episodes = sql.select(sql.func.count()).select_from(_EPISODES)
        ready_calls = episodes.join(_CALLS, _CALLS.c.episode == _EPISODES.c.id).where(is_ready)
        ready_groups = sql.select(sql.func.count(_EPISODES.c.group_id.distinct())).where(is_ready)
        uncommitted = episodes.where(_EPISODES.c.group_id.is_(None))
        with self._transaction() as database:
            return {
                "total_experience_count": int(_get(database, "calls")),
                "ready_experience_count": database.scalar(ready_calls),
                "ready_group_count": database.scalar(ready_groups),
                "uncommitted_episode_count": database.scalar(uncommitted),
            }

    def prune(self, seconds: float, last_trained: int) -> None:
        """Deletes the unrewarded calls and the trained groups that are older than `seconds`.

        A reward that has not been trained on stays, however old.
        """
        cutoff = time.time() - seconds
        old = (_EPISODES.c.taken_at < cutoff) & (_EPISODES.c.group_id <= last_trained)
        with self._transaction() as database:
            database.execute(_CALLS.delete().where(_CALLS.c.episode.is_(None), _CALLS.c.made_at < cutoff))
            database.execute(_CALLS.delete().where(_CALLS.c.episode.in_(sql.select(_EPISODES.c.id).where(old))))
            database.execute(_EPISODES.delete().where(old))

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def _transaction(self, owned: bool = True) -> Iterator[Any]:
        try:
            with self._engine.begin() as database:
                if owned and _get(database, "owner") != self._owner:
                    raise StoreError(f"Another run has opened {self._name}. Each needs a store of its own.")
                yield database
        except sql.exc.DBAPIError as error:
            raise StoreError(f"The store {self._name} failed: {error.orig}") from error


def _from_before(turn: Completion, step: int) -> Completion:
    """Marks a turn that an earlier run sampled as stale at `step`.

    That run's versions count other weights, and its choices of experts are of no use to this one.
    """
    resumed = tuple((start, min(version, step - 1)) for start, version in turn.resumed)
    return replace(turn, version=min(turn.version, step - 1), resumed=resumed, routed_experts=None)


def _get(database: Any, name: str) -> str:
    return str(database.scalar(sql.select(_FACTS.c.value).where(_FACTS.c.name == name)))


def _set(database: Any, name: str, value: object) -> None:
    database.execute(_FACTS.update().where(_FACTS.c.name == name).values(value=str(value)))


def _count(database: Any, name: str, more: int) -> int:
    """Adds to one of the `_COUNTERS`, and returns the new total."""
    total = int(_get(database, name)) + more
    if more:
        _set(database, name, total)
    return total


def _dump(completion: Completion, text: str) -> str:
    plain = ("token_ids", "logprobs", "finish_reason", "version", "engine", "resumed")
    content = {name: getattr(completion, name) for name in plain} | {"prompt_ids": list(completion.prompt_ids)}
    if completion.routed_experts is not None:
        content["routed_experts"] = completion.routed_experts.tolist()
    if images := completion.images:
        # A request's images are always bytes, and never paths.
        files = [base64.b64encode(cast(bytes, file)).decode() for file in images.files]
        content["images"] = {
            "files": files,
            "compact_ids": list(images.compact_ids),
            "tokens_after": images.tokens_after,
        }
    return json.dumps(content | {"text": text}, separators=(",", ":"))


def _load(stored: str) -> tuple[Completion, str]:
    content = json.loads(stored)
    text = content.pop("text")
    content["resumed"] = tuple(map(tuple, content["resumed"]))
    if "routed_experts" in content:
        content["routed_experts"] = np.array(content["routed_experts"])
    if images := content.get("images"):
        images["files"] = tuple(map(base64.b64decode, images["files"]))
        content["images"] = Images(**images)
    return Completion(**content), text
