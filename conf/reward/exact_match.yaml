# @package rollout
reward_funcs: [exact_match]
