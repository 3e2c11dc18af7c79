_target_: lightning_rollout.make_algorithm
name: cispo
# Any setting in docs/algorithms.md passes through: +algorithm.num_iterations=2
