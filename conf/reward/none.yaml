# @package rollout
# For a workflow or an endpoint that gives the rewards.
reward_funcs: null
