"""The same scripted replies go to TRL's GRPOTrainer and to us, and a reward function must receive the same."""

import copy

import pytest
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer
from trl.chat_template_utils import add_response_schema

from tests.support import chats
from tests.support.agents import add
from tests.support.replies import CALL, END, LOOKS, THINKS, Pantry

QUESTION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is 1 + 2?"}]


# The template, the prompt, the replies, and the arguments that both trainers take.
CASES = {
    "plain": ("qwen3", "1 + 2 =", [f" <think>a</think> 3{END}"], {}),
    "chat": ("qwen2_5", QUESTION, [f" It is 3. {END}"], {}),
    "cut off": ("qwen2_5", QUESTION, ["It is"], {}),
    "thinking": ("qwen3", QUESTION, [f"{THINKS}4{END}"], {}),
    "prefilled thinking": ("qwen3_5_think", QUESTION, [f"maybe 5\n</think>\n\n4{END}"], {}),
    "thinking, parsed": ("qwen3", QUESTION, [f"{THINKS}4{END}"], {}),
    "prefilled thinking, parsed": ("qwen3_5_think", QUESTION, [f"maybe 5\n</think>\n\n4{END}"], {}),
    "no field for thinking, parsed": ("olmo3_instruct", QUESTION, [f"{THINKS}4{END}"], {}),
    "a call without tools, parsed": ("qwen3", QUESTION, [f"{CALL}{END}"], {}),
    "channels, parsed": (
        "gptoss",
        QUESTION,
        ["<|channel|>analysis<|message|>PLAN<|end|><|start|>assistant<|channel|>final<|message|>42<|return|>"],
        {},
    ),
    "tools": (
        "qwen3",
        QUESTION,
        [f"{THINKS}Adding.\n{CALL}\n{CALL}{END}", f"{THINKS}{CALL}{END}", f"{THINKS}3{END}"],
        {"tools": [add]},
    ),
    "environment": ("qwen3_5_think", QUESTION, LOOKS, {"environment_factory": Pantry}),
    "environment without prompts": ("qwen3_5_think", None, LOOKS, {"environment_factory": Pantry}),
}


def recording(received):
    def reward(trainer_state, log_metric, log_extra, **arguments):
        progress = [getattr(trainer_state, name) for name in ("global_step", "max_steps", "epoch", "num_train_epochs")]
        received.append(copy.deepcopy(arguments) | {"trainer_state": progress})
        return [0.0, 1.0]

    return reward


def given_by_trl(tokenizer, rows, replies, options):
    class Scripted(GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            return [chats.next_reply(tokenizer, replies, ids) for ids in prompt_ids], None, None

    received = []
    quiet = {
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "report_to": "none",
        "save_strategy": "no",
    }
    sizes = {
        "num_generations": 2,
        "per_device_train_batch_size": 2,
        "max_completion_length": 900,
        "num_train_epochs": 1,
    }
    config = GRPOConfig("out", shuffle_dataset=False, disable_tqdm=True, **quiet, **sizes)
    model, data = copy.deepcopy(chats.make_model()), Dataset.from_list(rows)
    Scripted(model, recording(received), config, data, processing_class=tokenizer, **options).train()
    return received


@pytest.mark.parametrize("case", CASES)
def test_a_reward_function_receives_what_trl_gives_it(case, scripted_engine):
    name, prompt, replies, options = CASES[case]
    rows = [{"level": level} | ({"prompt": prompt} if prompt else {}) for level in (1, 2)]

    def tokenizer():
        made = chats.make_tokenizer(name, "<|return|>" if name == "gptoss" else END)
        return add_response_schema(made) if "parsed" in case else made

    received = []
    data = {"train": rows, "prompt_key": prompt and "prompt", "prompts_per_step": 1, "shuffle": False}
    data["chat"] = False if case == "plain" else None
    rollout = {"reward_funcs": recording(received), **options}
    scripted_engine.run(tokenizer(), replies, data, rollout, max_steps=-1, max_epochs=1)
    assert [arguments.pop("prompt", [None])[0] for arguments in received] == [prompt] * 2  # a column like any other
    assert received == given_by_trl(tokenizer(), rows, replies, options)
