# @package rollout
reward_funcs: [one_word]
