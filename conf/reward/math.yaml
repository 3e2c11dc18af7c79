# @package rollout
reward_funcs: [math]
