"""Runs an episode, by a workflow or as a single turn, and keeps count of those that fail."""

import traceback
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any

from lightning_rollout.chat.codec import Codec
from lightning_rollout.chat.messages import read_tools
from lightning_rollout.chat.renderer import ChatFormat, RenderedPrompt, Renderer
from lightning_rollout.data.sources import Table
from lightning_rollout.errors import InputError, WorkflowError, naming_row
from lightning_rollout.records import (
    WORKFLOW_SCORE,
    Completion,
    Episode,
    Group,
    Messages,
    Prompt,
    Request,
    Sampling,
    derive_seed,
)
from lightning_rollout.utils.failures import Failures
from lightning_rollout.utils.lookup import find, is_async
from lightning_rollout.workflows.chat_completer import ChatCompleter, Complete
from lightning_rollout.workflows.generate import Generate, Limits, finite_reward
from lightning_rollout.workflows.tool_runner import Tool, ToolRunner
from lightning_rollout.workflows.tools import EnvironmentFactory, ToolUse

Workflow = Callable[[dict[str, Any], Generate], Awaitable[float | None]]
_USUAL_CONTEXT = 8192
_FAILURES_TO_STOP = 8


class EpisodeRunner:
    """Turns a prompt into an episode: one completion, or all the calls that a workflow makes.

    `tools` and `environment_factory` stand for the built-in workflow `ToolUse`. A run calls `prepare` and
    `choose_context` before it generates. For each group it then calls `play` once for every episode, `settle`
    before the rewards run, and `release` after them.
    """

    def __init__(
        self,
        workflow: Workflow | str | None,
        tools: Sequence[Tool | str] | None,
        environment_factory: EnvironmentFactory | str | None,
        limits: Limits,
        isolate: bool | None = None,
    ) -> None:
        self.limits = limits
        self.workflow = find(workflow, "workflow")
        self._tool_use: ToolUse | None = None
        if tools or environment_factory:
            if workflow is not None:
                raise InputError("A `workflow` replaces `tools` and `environment_factory`. It can pass its own tools.")
            if isinstance(tools, str) or callable(tools):
                tools = [tools]
            runner = ToolRunner([find(tool, "tool") for tool in tools or ()], limits, isolate)
            self._tool_use = ToolUse(runner, find(environment_factory, "environment"))
            self.workflow = self._tool_use
        elif workflow is not None and not is_async(self.workflow):
            raise InputError(f"`workflow` must be an async function of a row and `generate`, not {workflow!r}.")
        self.gives_rewards = self._tool_use.gives_rewards if self._tool_use else workflow is not None
        self.writes_prompts = workflow is not None or environment_factory is not None
        self._failures = Failures(
            what="episodes",
            outcome="are not trained on",
            error=WorkflowError,
            max_ratio=limits.max_failure_ratio,
            min_failures=_FAILURES_TO_STOP,
        )

    def prepare(self, codec: Codec, form: ChatFormat) -> int:
        """Makes the renderer. Returns the most tokens that describing the tools adds to a prompt."""
        if self.workflow and form.chat is None and codec.has_template:
            form = replace(form, chat=True)
        self.renderer = Renderer(codec, form)
        if self._tool_use is None:
            return 0
        chat = [{"role": "user", "content": "."}]
        lengths = [len(self.renderer.render(chat, tools).token_ids) for tools in [[], *self._tool_use.schemas]]
        without_tools = lengths[0]
        return max(lengths) - without_tools

    def check(self, table: Table) -> None:
        """Raises `InputError` for a data set whose rows cannot be run."""
        if table.prompt_key is None and self.workflow is None:
            raise InputError("`prompt_key` can be None only with a `workflow` or an `environment_factory`.")
        if self._tool_use:
            for index, row in table.rows.items():
                with naming_row(table.name, index):
                    self._tool_use.check(row)

    @property
    def has_environments(self) -> bool:
        return self._tool_use is not None and len(self._tool_use.schemas) > 1

    def first_opening(self, prompt: Prompt) -> RenderedPrompt:
        """What the model is first shown, as far as that is known without running the episode."""
        if self._tool_use is None:
            return RenderedPrompt("", prompt.token_ids, prompt.images, prompt.ending)
        return self.renderer.render(self._opening(prompt), self._tool_use.schemas[-1])

    def choose_context(self, limit: float, longest_prompt: int, completion: int) -> int:
        """Sets and returns the context length of a run with several turns. `limit` is the model's own."""
        usual = max(_USUAL_CONTEXT, longest_prompt + 4 * completion)
        self.context_length = int(min(limit, self.limits.max_context_length or usual))
        return self.context_length

    async def play(
        self, group: Group, sample: Complete, sampling: Sampling, seed_key: tuple[object, ...], task_seed: int
    ) -> Episode:
        """Runs one episode on the group's prompt. A workflow's error is kept in `Episode.failure`, and not raised.

        `seed_key` seeds this episode's sampling. `task_seed` is the same for the whole group.
        """
        prompt = group.prompt
        if self.workflow is None:
            request = Request(prompt.token_ids, sampling, derive_seed(*seed_key, 0), prompt.images)
            return self._single_turn(prompt, await sample(request, None), request.seed)
        completer = ChatCompleter(self.renderer, sample, sampling, self.context_length)
        generate = Generate(
            completer=completer,
            opening=self._opening(prompt),
            tools=prompt.tools if prompt.messages else read_tools(prompt.columns.get("tools")),
            seed=task_seed,
            sampling_seed=derive_seed(*seed_key),
            limits=self.limits,
        )
        episode = generate.episode
        reward = None
        try:
            async with generate.deadline:
                returned = await self.workflow(dict(prompt.columns), generate)
            reward = None if returned is None else finite_reward(returned)
        except (Exception, SystemExit) as error:
            if generate.deadline.expired():
                episode.failure = f"It ran longer than `episode_timeout`, {self.limits.episode_timeout} s."
            elif not episode.cut_short:  # after `EpisodeOver`, an error is the workflow's way to end, and no failure
                episode.failure = "".join(traceback.format_exception(error))
        if generate.engine_failure:
            raise generate.engine_failure
        if episode.failure:
            self._failures.note(f"One on row {prompt.index + 1} ended like this:\n{episode.failure}")
        else:
            self._failures.note(None)
        episode.response = self.renderer.reader.decode(episode.response_ids)
        if self.gives_rewards:
            episode.scores[WORKFLOW_SCORE] = None if episode.failure else reward
        counts = {"episodes/mean_turns": len(episode.turns), "episodes/failed_ratio": episode.failure is not None}
        for name, value in (generate.metrics | counts).items():
            group.metrics.setdefault(name, []).append(float(value))
        # A copy, since a call that outlives the workflow would still add its turn to `episode`.
        return replace(episode, turns=list(episode.turns), gaps=dict(episode.gaps))

    def settle(self, group: Group, is_only_source: bool) -> None:
        """Makes the workflow's score from what it returned and what its steps earned.

        An episode that a limit ended before it could return is given the worst that its group returned, and at most 0.
        Left unscored, it would do better than one that ended and failed.
        """
        if not self.gives_rewards:
            return
        played = [episode for episode in group.episodes if episode.failure is None]
        scores = [episode.scores[WORKFLOW_SCORE] for episode in played]
        returned = [score for score in scores if score is not None]
        if returned:
            worst = min(0.0, *returned)
        elif is_only_source:
            worst = 0.0
        else:
            worst = None  # the workflow may never return a reward, and leave that to `reward_funcs`
        for episode in played:
            score = episode.scores[WORKFLOW_SCORE]
            if score is None and episode.cut_short:
                score = worst
            if episode.step_rewards:
                score = (score or 0.0) + sum(episode.step_rewards.values())
            episode.scores[WORKFLOW_SCORE] = score

    def release(self, group: Group) -> None:
        """Hands the group's environments back for reuse. Call it once the rewards have seen them."""
        for episode in group.episodes:
            if self._tool_use and episode.environment is not None:
                self._tool_use.release(episode.environment)
            episode.environment = None

    def review(self, groups: list[Group], must_score: bool) -> None:
        """Stops the run if most episodes or tool calls failed, or if `must_score` and the workflow scores none."""
        self._failures.review()
        if self._tool_use:
            self._tool_use.runner.failures.review()
        episodes = [episode for group in groups for episode in group.episodes]
        finished = [episode for episode in episodes if not episode.failure and not episode.cut_short]
        if must_score and finished and all(episode.reward is None for episode in finished):
            raise WorkflowError("The workflow returned no reward, and there are no `reward_funcs`.")

    async def close(self) -> None:
        if close := getattr(self.workflow, "aclose", None):
            await close()

    def _single_turn(self, prompt: Prompt, completion: Completion, seed: int) -> Episode:
        reader = self.renderer.reader
        find_calls = bool(prompt.tools or (prompt.messages and reader.has_own_template))
        reply = reader.read(completion, prompt.ending, prompt.tools, find_calls, seed)
        return Episode(
            [completion],
            reply.text,
            messages=[dict(reply)],
            tools=prompt.tools,
            verbatim={0: reply.verbatim} if reply.verbatim else {},
            response=None if reply.is_plain else reader.decode(completion.token_ids),
            trl_thinking_key=reader.trl_thinking_key(bool(prompt.tools)),
        )

    def _opening(self, prompt: Prompt) -> Messages:
        """The prompt as the messages that a workflow begins with. There are none if the row has no prompt."""
        images = self.renderer.codec.images_in(prompt.columns) if prompt.content else ()
        as_chat = replace(self.renderer.form, chat=True)
        return as_chat.messages(prompt.content, images) or []
