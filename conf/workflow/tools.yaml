# @package rollout
# Such as [tools.py:search, tools.py:calculate]
tools: ???
