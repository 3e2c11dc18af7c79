"""A sampler whose choices depend on all that it has observed."""

import torch


class Curriculum:
    def setup(self, prompts):
        self.weights = torch.ones(len(prompts), dtype=torch.float64)
        self.chosen = []
        self.observed = []

    def next(self, count, rng):
        indices = rng.choice(len(self.weights), count, p=(self.weights / self.weights.sum()).numpy())
        self.chosen += list(indices)
        return indices

    def observe(self, result):
        self.weights[result.index] *= 0.1 + sum(result.rewards)
        self.observed.append((result.index, result.rewards))

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)
