# @package rollout
reward_funcs: [format]
