_target_: lightning_rollout.make_algorithm
name: distill
teacher: ???
# Any setting in docs/algorithms.md passes through: +algorithm.num_iterations=2
