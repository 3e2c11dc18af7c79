# @package rollout
reward_funcs: [similarity]
