import pytest

from lightning_rollout.patches.replacing import replacing


class Thing:
    shared = "class"


@pytest.mark.parametrize("name", ["shared", "own"])
def test_the_object_is_as_it_was_even_after_an_error(name):
    thing = Thing()
    thing.own = "instance"
    with pytest.raises(KeyError, match="replaced"), replacing(thing, name, "replaced"):
        raise KeyError(getattr(thing, name))
    assert vars(thing) == {"own": "instance"}


def test_a_name_that_is_gone_is_noticed():
    with pytest.raises(AttributeError), replacing(Thing(), "renamed", None):
        pass
