"""Plays episodes of several turns on a real Trainer, and reads them."""

from lightning_rollout.data.packing import Sample
from tests import tiny
from tests.runs import fit
from tests.support import agents
from tests.support.agents import make_agent_module


def play(engine, module=None, data=None, steps=1, **rollout):
    data = {"train": agents.make_rows(16), "prompts_per_step": 8, "chat": None} | (data or {})
    return fit(engine, module or make_agent_module(), data, {"max_turns": 4} | rollout, max_steps=steps)


def contents(run, role):
    return [message["content"] for one in run.episodes for message in one.messages if message["role"] == role]


def assert_is_the_plain_gradient(run):
    samples = [Sample(episode.turns, episode.advantage) for episode in run.episodes]
    assert tiny.relative_error(run.gradients[0], tiny.padded_gradient(make_agent_module().model, samples)) < 1e-4
    assert run.metrics[0]["sampling/sampling_logp_difference/mean"] < 0.02


class LowWords:
    """Pays at each of three steps for a reply that begins with one of the first ten words."""

    def reset(self, seed, options):
        self.steps = 0
        return f"w{seed % 30}", {}

    async def step(self, action):
        self.steps += 1
        return "w3", float(action.split(" ")[0] in tiny.WORDS[:10]), self.steps == 3, False, {}
