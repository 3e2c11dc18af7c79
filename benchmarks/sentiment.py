"""PPO against a real reward model, the SST-2 sentiment classifier: `python -m benchmarks.sentiment`."""

import argparse
import logging
from contextlib import closing

from benchmarks.presets import started_engine, train
from benchmarks.workload import MODEL
from lightning_rollout import PolicyModule, RewardModel, RolloutCallback, RolloutDataModule, make_algorithm
from lightning_rollout.data.tasks import review_openings

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=20)
    parser.add_argument("--engine", choices=["vllm", "transformers"], default="transformers")
    options = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    algorithm = make_algorithm("ppo", beta=0.05, kl_target=4.0, kl_horizon=64)
    with closing(started_engine(options.engine)) as engine:
        settings = {"num_generations": 2, "max_completion_length": 12, "val_num_generations": 2, "val_temperature": 1.0}
        rollout = RolloutCallback(RewardModel(CLASSIFIER, "POSITIVE"), engine=engine, seed=0, **settings)
        data = RolloutDataModule(review_openings(), val=48, prompts_per_step=16, chat=False)
        curve = train(PolicyModule(MODEL, 2e-5, algorithm), data, rollout, options.rollouts, every=5)
    print("Held-out probability of POSITIVE, every 5 rollouts:", *(f"{reward:.2f}" for reward in curve.rewards))
    print("KL a token at each rollout's first update:", *(f"{kl:.2f}" for kl in curve.kls[:: algorithm.num_iterations]))


if __name__ == "__main__":
    main()
