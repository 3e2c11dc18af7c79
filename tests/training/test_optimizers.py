"""PolicyModule's `optimizer`."""

from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn.utils import parameters_to_vector

from lightning_rollout.errors import InputError
from lightning_rollout.train import assemble
from tests import tiny
from tests.runs import fit, make_module
from tests.support.configs import settings_of

SGD = partial(torch.optim.SGD, lr=0.5, momentum=0.9)


def with_sgd(**options):
    return make_module(**{"learning_rate": 1e-6, "optimizer": SGD} | options)


def test_it_makes_the_update(transformers_engine):
    run = fit(transformers_engine, with_sgd(), max_steps=1)
    moved = parameters_to_vector(run.module.parameters()) - parameters_to_vector(tiny.make_model().parameters())
    assert tiny.relative_error(moved, -0.5 * run.gradients[0]) < 1e-4


def test_it_resumes_exactly_and_not_as_another_class(transformers_engine):
    fit(transformers_engine, with_sgd(), max_steps=1).trainer.save_checkpoint("a.ckpt")
    resumed = fit(transformers_engine, with_sgd(), ckpt_path="a.ckpt")
    unbroken = fit(transformers_engine, with_sgd())
    torch.testing.assert_close(resumed.module.state_dict(), unbroken.module.state_dict(), atol=0, rtol=0)
    with pytest.raises(InputError, match=r"SGD.*cannot go on as.*AdamW"):
        fit(transformers_engine, ckpt_path="a.ckpt")


@pytest.mark.parametrize("critic_rate, rates", [(None, [0.5]), (0.01, [0.5, 0.01])])
def test_it_steps_a_critic_too(transformers_engine, critic_rate, rates):
    run = fit(transformers_engine, with_sgd(algorithm="ppo", critic_learning_rate=critic_rate))
    assert [group["lr"] for group in run.trainer.optimizers[0].param_groups] == rates
    assert run.module.critic.get_output_embeddings().weight.any()  # which starts at zero


def test_the_command_builds_one(model_folder):
    own = ["+model.optimizer._target_=torch.optim.SGD", "+model.optimizer._partial_=true"]
    own += ["+model.optimizer.lr=${model.learning_rate}", "experiment=last_word", f"model.name={model_folder}"]
    optimizer = assemble(settings_of(*own), Path())[1].configure_optimizers()["optimizer"]
    assert (type(optimizer), optimizer.defaults["lr"]) == (torch.optim.SGD, 3e-5)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"optimizer": "sgd"}, "must be a function of the parameters"),
        ({"optimizer": list}, "must return a torch.optim.Optimizer"),
        ({"optimizer": lambda parameters: SGD(parameters[2:])}, "leaves out 2"),
        ({"learning_rate": 0.1}, "`learning_rate` is 0.1, and the `optimizer` function chose 0.5"),
        ({"weight_decay": 0.1}, "`weight_decay` is 0.1"),
    ],
)
def test_a_mistake_or_a_contradiction_is_named(options, message):
    with pytest.raises(InputError, match=message):
        with_sgd(**options).configure_optimizers()
