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
    """A workflow that plays a text environment with Gymnasium's `reset` and `step`.

    Each observation is a user's message, and each reply, without its thinking, is an action. The episode's reward is
    the sum of the steps' rewards.

    Args:
        make: Returns a new environment, whose methods may be async, or is named as "file.py:function". `reset` gets
            a `seed`: the row's, or one that the group shares. If it takes `options`, it gets the row there.

    Example::

        class Double:
            def reset(self, seed):
                self.number = seed % 100
                return f"What is twice {self.number}?", {}

            def step(self, action):
                reward = float(action.strip() == str(2 * self.number))
                return "", reward, True, False, {}

        data = RolloutDataModule([{"seed": seed} for seed in range(256)], prompt_key=None)
        rollout = RolloutCallback(workflow=TextEnvironment(Double))
    """

    def __init__(self, make: Callable[[], Any] | str) -> None:
        make = find(make, "environment")
        is_instance = hasattr(make, "step") and not isinstance(make, type)
        if not callable(make) or is_instance:
            raise InputError(f"Episodes run side by side, so `make` must make a new environment. This is {make!r}.")
        self._make = make

    async def __call__(self, row: dict[str, Any], generate: Generate) -> float:
        environment = await call(self._make)
        try:
            seed = generate.seed if row.get("seed") is None else int(row["seed"])
            arguments: dict[str, Any] = {"seed": seed}
            if "options" in inspect.signature(environment.reset).parameters:
                arguments["options"] = row
            observation, info = await call_alone(environment.reset, **arguments)
            messages = list(generate.opening)
            ended = False
            while not ended:
                suffix = (info or {}).get("suffix")  # GEM's reminder of what an action looks like
                messages.append({"role": "user", "content": f"{observation}\n{suffix}" if suffix else observation})
                reply = await generate(messages)
                messages.append(reply)
                action = content_with_calls(reply)
                observation, reward, terminated, truncated, info = await call(environment.step, action)
                generate.reward(reward)
                ended = terminated or truncated
        finally:
            if hasattr(environment, "close"):
                await call(environment.close)
        return 0.0  # the steps' rewards are added to this


class TextArena(TextEnvironment):
    """A workflow that plays a one-player game of TextArena.

    Args:
        game: The game's id.
        options: Passed to `textarena.make`.

    Example::

        data = RolloutDataModule([{"seed": seed} for seed in range(256)], prompt_key=None)
        rollout = RolloutCallback(workflow=TextArena("GuessTheNumber-v0"))
    """

    def __init__(self, game: str, **options: Any) -> None:
        try:
            import textarena

            textarena.make(game, **options)
        except (ImportError, ValueError) as error:
            raise InputError(f"TextArena's game {game!r} could not be made: {error}") from error
        super().__init__(lambda: _ArenaGame(textarena.make(game, **options)))


class _ArenaGame:
    """Gives a TextArena game Gymnasium's `reset` and `step`."""

    def __init__(self, game: Any) -> None:
        self._game = game
        self._seen = ""

    def reset(self, seed: int) -> tuple[str, dict[str, Any]]:
        self._game.reset(num_players=1, seed=seed)
        return self._news(), {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        done, _ = self._game.step(action)
        if not done:
            return self._news(action), 0.0, False, False, {}
        rewards_by_player = self._game.close()[0]
        return "", rewards_by_player[0], True, False, {}

    def _news(self, action: str | None = None) -> str:
        """What the game has said since the last action. Its observation repeats all before, which the chat holds."""
        whole = str(self._game.get_observation()[1])
        news = whole.removeprefix(self._seen)
        self._seen = whole
        if action is not None:
            with contextlib.suppress(ValueError):
                after_action = news.index(action) + len(action)
                news = news[news.index("[GAME]", after_action) :]
        return news.strip()
