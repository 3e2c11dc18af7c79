"""Which prompt stands at each place of a run: by the data's own order, or as a user's sampler chooses."""

from dataclasses import replace
from numbers import Integral
from typing import Any, Protocol

import numpy as np

from lightning_rollout.data.order import PromptOrder
from lightning_rollout.data.sampler import GroupResult, Sampler
from lightning_rollout.errors import InputError
from lightning_rollout.records import Group, Prompt
from lightning_rollout.rollout.schedule import Schedule
from lightning_rollout.utils.ranks import Ranks
from lightning_rollout.utils.storable import storable_copy


class PromptSupply(Protocol):
    """All ranks make the same calls, and get the same prompts."""

    def draw(self, places: list[int], schedule: Schedule, seed: int) -> list[Prompt]:
        """The prompts at those places, which count over all epochs."""

    def substitute(self, prompts: list[Prompt], places: list[int], key: list[int], attempt: int) -> dict[int, Prompt]:
        """Others for those places in a rollout's `prompts`. `key` seeds the choice, and attempts count from 1."""

    def observe(self, groups: list[Group]) -> None:
        """This rank's, once they are scored."""

    def state_dict(self) -> dict[str, Any] | None: ...

    def load_state_dict(self, state: dict[str, Any] | None) -> None: ...


class OrderedPrompts:
    """Each follows from its place and the seed alone, so there is nothing to save."""

    def __init__(self, order: PromptOrder) -> None:
        self._order = order
        self._in_rollout: set[tuple[str, int]] = set()

    def draw(self, places: list[int], schedule: Schedule, seed: int) -> list[Prompt]:
        return [self._order.at(place, schedule.seed_at(place, seed)) for place in places]

    def substitute(self, prompts: list[Prompt], places: list[int], key: list[int], attempt: int) -> dict[int, Prompt]:
        if attempt == 1:
            self._in_rollout = {(prompt.source, prompt.index) for prompt in prompts}
        substitutes = {}
        for place in places:
            other = self._order.substitute(prompts[place], [*key, place], attempt, self._in_rollout)
            self._in_rollout.add((other.source, other.index))
            substitutes[place] = other
        return substitutes

    def observe(self, groups: list[Group]) -> None:
        pass

    def state_dict(self) -> None:
        return None

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        pass


class SampledPrompts:
    """Only the first rank's sampler runs, so the ranks agree even if it uses randomness of its own.

    Each draw has a number, which it carries as its prompt's `epoch`. That gives it sampling seeds of its own, also
    when a row is chosen twice.
    """

    def __init__(self, sampler: Sampler, prompts: list[Prompt], ranks: Ranks) -> None:
        self._sampler = sampler
        self._name = type(sampler).__name__
        self._prompts = prompts
        self._ranks = ranks
        self._under_way: dict[int, int] = {}  # the index of each draw that has not been observed
        with ranks.together():
            if ranks.rank == 0:
                sampler.setup(prompts)
                self.state_dict()  # or a state that cannot be stored would show only at the first checkpoint

    def draw(self, places: list[int], schedule: Schedule, seed: int) -> list[Prompt]:
        return self._choose(places, [seed, *places[:1]])

    def substitute(self, prompts: list[Prompt], places: list[int], key: list[int], attempt: int) -> dict[int, Prompt]:
        draws = [-(attempt * len(prompts) + place) for place in places]  # negative, as no place of the run is
        return dict(zip(places, self._choose(draws, [*key, attempt]), strict=True))

    def observe(self, groups: list[Group]) -> None:
        own = {group.prompt.epoch: GroupResult.of(self._under_way[group.prompt.epoch], group) for group in groups}
        results = {draw: result for of_rank in self._ranks.gather(own) for draw, result in of_rank.items()}
        for draw in sorted(results, key=abs):
            del self._under_way[draw]
            if self._ranks.rank == 0:
                self._sampler.observe(results[draw])

    def state_dict(self) -> dict[str, Any]:
        state = None
        if self._ranks.rank == 0:
            state = storable_copy(self._sampler.state_dict(), f"{self._name}.state_dict()")
        return {"name": self._name, "state": state, "under_way": dict(self._under_way)}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """Another kind of sampler begins afresh."""
        if state is None or state["name"] != self._name:
            return
        self._under_way = dict(state["under_way"])
        if self._ranks.rank == 0:
            self._sampler.load_state_dict(state["state"])

    def _choose(self, draws: list[int], key: list[int]) -> list[Prompt]:
        """A draw that was under way at a checkpoint keeps its prompt."""
        new = [draw for draw in draws if draw not in self._under_way]
        if new:
            with self._ranks.together():
                indices = self._ask_sampler(len(new), key) if self._ranks.rank == 0 else []
            self._under_way.update(zip(new, self._ranks.gather(indices)[0], strict=True))
        return [replace(self._prompts[self._under_way[draw]], epoch=draw) for draw in draws]

    def _ask_sampler(self, count: int, key: list[int]) -> list[int]:
        chosen: Any = self._sampler.next(count, np.random.default_rng(key))
        indices = chosen.tolist() if hasattr(chosen, "tolist") else chosen
        if not isinstance(indices, list | tuple | range) or len(indices) != count:
            raise InputError(f"{self._name}.next must return a list of {count} indices, not {chosen!r:.80}.")
        for index in indices:
            if isinstance(index, bool) or not isinstance(index, Integral) or not 0 <= int(index) < len(self._prompts):
                raise InputError(
                    f"{self._name}.next returned {index!r:.80}, and the prompts' indices are from 0 to "
                    f"{len(self._prompts) - 1}."
                )
        return [int(index) for index in indices]
