"""The workflow in which the model calls tools until it answers."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from lightning_rollout.chat.messages import read_tools
from lightning_rollout.errors import EpisodeOver, InputError
from lightning_rollout.records import Messages, Schema
from lightning_rollout.workflows.calling import call, call_alone, describe
from lightning_rollout.workflows.generate import Generate
from lightning_rollout.workflows.tool_runner import Tool, ToolRunner

EnvironmentFactory = Callable[[], Any] | Mapping[str, Callable[[], Any]]


class ToolUse:
    """The workflow behind `tools` and `environment_factory`: the model calls tools until it replies without a call.

    An environment is TRL's kind: its public methods are tools, except `reset` and `get_reward`.
    """

    def __init__(self, runner: ToolRunner, environment_factory: EnvironmentFactory | None) -> None:
        self.runner = runner
        self._tools = runner.tools
        self._by_row = isinstance(environment_factory, Mapping)
        factories: Any = environment_factory if self._by_row else {None: environment_factory}
        self._factories = {name: factory for name, factory in factories.items() if factory is not None}
        self._idle: dict[str | None, list[Any]] = defaultdict(list)  # environments, by the name of their factory
        self._reusable: dict[int, str | None] = {}  # the factory's name, by the `id` of an environment in use
        self.gives_rewards = False
        self.schemas: list[list[Schema]] = [self._schemas(None)]  # of each set of tools that an episode may get
        for name, factory in self._factories.items():
            environment = factory()
            if not callable(getattr(environment, "reset", None)):
                raise InputError(f"The environment {type(environment).__name__} needs a `reset` method.")
            self._idle[name].append(environment)
            self.schemas.append(self._schemas(environment))
            self.gives_rewards |= hasattr(environment, "get_reward")

    def check(self, row: dict[str, Any]) -> None:
        """Raises `InputError` if the row names an environment or a tool that the run lacks."""
        if self._by_row and row.get("environment") not in self._factories:
            raise InputError(f"'environment' must be one of {list(self._factories)}, not {row.get('environment')!r}.")
        functions = {schema["function"]["name"] for schemas in self.schemas for schema in schemas}
        for schema in read_tools(row.get("tools")):
            name = schema["function"]["name"]
            if name not in functions:
                raise InputError(f"Its `tools` has {name!r}, and the run has functions only for {sorted(functions)}.")

    def release(self, environment: Any) -> None:
        """Keeps an environment for a later episode, since one may be costly to make."""
        if id(environment) in self._reusable:
            self._idle[self._reusable.pop(id(environment))].append(environment)

    async def __call__(self, row: dict[str, Any], generate: Generate) -> float | None:
        environment = None
        if self._factories:
            name = row["environment"] if self._by_row else None
            environment = self._idle[name].pop() if self._idle[name] else await call(self._factories[name])
            columns = dict(row)
            if self._by_row:
                del columns["environment"]
            generate.observe(await call_alone(environment.reset, **columns))
        tools = self._named(environment)
        timed_out = await _converse(list(generate.opening), tools, self.runner, generate)
        if environment is None:
            return None
        reward = await call(environment.get_reward) if hasattr(environment, "get_reward") else None
        generate.episode.environment = environment
        if not timed_out:  # after a timeout, a call may still be running on it
            self._reusable[id(environment)] = name
        return reward

    async def aclose(self) -> None:
        self.runner.workers.close()

    def _named(self, environment: Any) -> dict[str, Tool]:
        """The run's tools and the environment's methods, by the names that the model calls them."""
        methods = [
            getattr(environment, name)
            for name, _ in inspect.getmembers(type(environment), inspect.isfunction)
            if not name.startswith("_") and name not in ("reset", "get_reward")
        ]
        named = {describe(tool)["function"]["name"]: tool for tool in self._tools + methods}
        if len(named) < len(self._tools) + len(methods):
            raise InputError(f"Two tools have the same name, among {list(named)}.")
        return named

    def _schemas(self, environment: Any) -> list[Schema]:
        return [describe(tool) for tool in self._named(environment).values()]


async def _converse(messages: Messages, tools: dict[str, Tool], runner: ToolRunner, generate: Generate) -> bool:
    """Alternates replies and tool calls until the model answers. Returns whether a tool ran out of time."""
    failures: list[BaseException | None] = []  # for each call; None if it succeeded
    try:
        while True:
            reply = await generate(messages, list(tools.values()))
            messages.append(reply)
            if not (reply.malformed or reply.get("tool_calls")):
                break
            if not generate.turns_left:
                generate.episode.cut_short = True
                break
            if reply.malformed:
                failures.append(ValueError(reply.malformed))
                messages.append({"role": "user", "content": f"The tool call could not be read: {reply.malformed}"})
            # In order, since one call may depend on what the one before did.
            for request in reply.get("tool_calls", ()):
                content, failure = await runner.run(request["function"], tools)
                failures.append(failure)
                name = request["function"]["name"]
                messages.append({"role": "tool", "name": name, "tool_call_id": request["id"], "content": content})
    except EpisodeOver:
        pass
    generate.metrics["tools/call_frequency"] = len(failures)
    if failures:
        generate.metrics["tools/failure_frequency"] = sum(map(bool, failures)) / len(failures)
    return any(isinstance(failure, TimeoutError) for failure in failures)
