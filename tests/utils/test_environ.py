import os

import pytest

from lightning_rollout.utils.environ import temporary_environ


def test_the_environment_is_as_it_was_even_after_an_error(monkeypatch):
    monkeypatch.setenv("ROLLOUT_CHANGED", "old")
    before = dict(os.environ)
    with pytest.raises(KeyError, match="new 1"), temporary_environ({"ROLLOUT_CHANGED": "new", "ROLLOUT_ADDED": "1"}):
        os.environ["ROLLOUT_BY_THE_LIBRARY"] = "1"
        raise KeyError(f"{os.environ['ROLLOUT_CHANGED']} {os.environ['ROLLOUT_ADDED']}")
    assert dict(os.environ) == before
