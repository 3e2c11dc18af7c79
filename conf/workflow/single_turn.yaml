# @package rollout
# One prompt and one answer.
workflow: null
