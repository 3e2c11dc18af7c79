"""The workflow in which the model plays a text environment with Gymnasium's `reset` and `step`."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

from lightning_rollout.chat.formats import content_with_calls
from lightning_rollout.errors import InputError
from lightning_rollout.utils.lookup import find
from lightning_rollout.workflows.calling import call, call_alone
from lightning_rollout.workflows.generate import Generate


class TextEnvironment:
    """Each observation is a user's message, and each reply, without its thinking, is an action.

    Args:
        make: Returns a new environment, whose methods may be async, or is named as "file.py:function". `reset` gets
            a `seed`: the row's, or one that the group shares. If it takes `options`, it gets the row there.
    """

    def __init__(self, make: Callable[[], Any] | str) -> None:
        make = find(make, "environment")
        if not callable(make) or (hasattr(make, "step") and not isinstance(make, type)):
            raise InputError(f"Episodes run side by side, so `make` must make a new environment. This is {make!r}.")
        self._make = make

    async def __call__(self, row: dict[str, Any], generate: Generate) -> float:
        environment = await call(self._make)
        try:
            arguments: dict[str, Any] = {"seed": generate.seed if row.get("seed") is None else int(row["seed"])}
            if "options" in inspect.signature(environment.reset).parameters:
                arguments["options"] = row
            observation, info = await call_alone(environment.reset, **arguments)
            messages, ended = list(generate.opening), False
            while not ended:
                suffix = (info or {}).get("suffix")  # GEM's reminder of what an action looks like
                messages.append({"role": "user", "content": f"{observation}\n{suffix}" if suffix else observation})
                messages.append(reply := await generate(messages))
                action = content_with_calls(reply)
                observation, reward, terminated, truncated, info = await call(environment.step, action)
                generate.reward(reward)
                ended = terminated or truncated
        finally:
            if hasattr(environment, "close"):
                await call(environment.close)
        return 0.0  # beside the steps' rewards


class TextArena(TextEnvironment):
    """A one-player game of TextArena, by its id. `options` go to `textarena.make`."""

    def __init__(self, game: str, **options: Any) -> None:
        try:
            import textarena

            textarena.make(game, **options)
        except (ImportError, ValueError) as error:
            raise InputError(f"TextArena's game {game!r} could not be made: {error}") from error
        super().__init__(lambda: _ArenaGame(textarena.make(game, **options)))


class _ArenaGame:
    def __init__(self, game: Any) -> None:
        self._game, self._seen = game, ""

    def reset(self, seed: int) -> tuple[str, dict[str, Any]]:
        self._game.reset(num_players=1, seed=seed)
        return self._news(), {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        done, _ = self._game.step(action)
        return ("", self._game.close()[0][0], True, False, {}) if done else (self._news(action), 0.0, False, False, {})

    def _news(self, action: str | None = None) -> str:
        """Its observation repeats the whole game, which the chat already holds."""
        whole = str(self._game.get_observation()[1])
        news, self._seen = whole.removeprefix(self._seen), whole
        if action is not None:
            with contextlib.suppress(ValueError):
                news = news[news.index("[GAME]", news.index(action) + len(action)) :]
        return news.strip()
