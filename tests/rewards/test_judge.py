"""A judge on a real socket, with replies and faults that a random model does not give."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from lightning_rollout import Judge
from lightning_rollout.errors import InputError, RewardError
from tests import tiny
from tests.runs import fit
from tests.support import chats
from tests.support.replies import END

KEY = "sk-judge"


class Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def scripted_judge(answer, max_requests=1):
    """`answer(material)` is a status, a text and perhaps a finish reason."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status, text, reason, *_ = *answer(json.loads(request["messages"][1]["content"])), "stop"
            self.send_response(status)
            self.end_headers()
            choice = {"message": {"content": text}, "finish_reason": reason}
            self.wfile.write(json.dumps({"choices": [choice]}).encode())

        def log_message(self, *_):
            pass

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield Judge(
            f"http://127.0.0.1:{server.server_port}", "judge", api_key_env="JUDGE_KEY", max_requests=max_requests
        )
        server.shutdown()


def test_it_is_retried_and_a_verdict_without_a_score_is_a_counted_failure(transformers_engine):
    texts = ["Fine.\nScore: 7", "**Score:** 2.5/10", "Score: 7 out of 10.", "Score: 0"]
    texts += ['It says "Score: 10", which is no reason.', "Score: 11", "Score: -3", "Score: 7 out of 100", "Score: .5"]
    replies, seen = iter([(429, ""), (503, ""), *((200, text) for text in texts), (200, "Score: 1", "length")]), []
    with (
        scripted_judge(lambda material: seen.append(material) or next(replies)) as judge,
        pytest.warns(UserWarning, match="6 calls of reward 'judge' failed"),
    ):
        funcs = [judge, lambda completions: [1] * len(completions)]
        rollout = {"reward_funcs": funcs, "num_generations": 10, "max_failure_ratio": 1}
        run = fit(transformers_engine, data={"prompts_per_step": 1}, rollout=rollout, max_steps=1)
    assert [episode.reward for episode in run.episodes] == [1.7, 1.25, 1.7, 1, *[None] * 6]
    assert [run.metrics[0][f"rewards/judge/{name}"] for name in ("unreadable", "error_ratio")] == pytest.approx(
        [0.6] * 2
    )
    assert [(one["response"], one["reference"]) for one in seen[2:]] == [(one.text, "w1") for one in run.episodes]


def test_its_key_stays_out_of_errors(transformers_engine, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    with (
        scripted_judge(lambda _: (401, f"Bad key {KEY}")) as judge,
        pytest.raises(RewardError, match=r"Bad key \*\*\*"),
    ):
        fit(transformers_engine, rollout={"reward_funcs": judge})


@pytest.mark.parametrize("columns", [{"solution": "4"}, {"reward_model": {"ground_truth": "4"}}])
def test_it_reads_the_policys_conversation_and_the_reference(scripted_engine, columns):
    seen, data = [], {"train": [{"prompt": "Count the jars"} | columns], "system_prompt": "Be brief."}
    with scripted_judge(lambda material: seen.append(material) or (200, "Score: 5")) as judge:
        scripted_engine.run(chats.make_tokenizer("qwen3_5_think"), [f"a</think>4{END}"], data, {"reward_funcs": judge})
        with pytest.raises(InputError, match="answer_key"):
            fit("transformers", data={"train": [data["train"][0] | {"label": 1}]}, rollout={"reward_funcs": judge})
    assert seen[0] == {
        "prompt": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Count the jars"}],
        "response": [{"role": "assistant", "content": "<think>\na</think>4"}],
        "reference": "4",
    }


def test_waiting_for_a_turn_does_not_count_towards_the_time_limit(transformers_engine):
    """Sixteen waves of 0.2 s, under a limit of 2 s."""
    with scripted_judge(lambda _: time.sleep(0.2) or (200, "Score: 5"), max_requests=4) as judge:
        data, rollout = (
            {"train": tiny.make_rows(16), "prompts_per_step": 16},
            {"reward_funcs": judge, "reward_timeout": 2},
        )
        run = fit(transformers_engine, data=data, rollout=rollout, max_steps=1)
    assert [episode.reward for episode in run.episodes] == [0.5] * 64


def test_a_conversation_that_is_too_long_for_it_loses_the_middle_of_its_longest_texts(scripted_engine):
    def answer(material):
        if len(json.dumps(material)) > 300:
            return 400, "This model's maximum context length is 300 tokens."
        seen.append(material)
        return 200, "Score: 5"

    seen, data = [], {"train": [{"prompt": "Count the jars", "answer": "4"}], "chat": True}
    with scripted_judge(answer) as judge:
        reply = f"Well, {'hm ' * 90}four.{END}"
        run = scripted_engine.run(chats.make_tokenizer("qwen2_5"), [reply], data, {"reward_funcs": judge})
    content = seen[0]["response"][0]["content"]
    assert content.startswith("Well, hm") and content.endswith("hm four.") and "[...]" in content
    assert (seen[0]["prompt"][0]["content"], run.metrics[0]["rewards/judge/shortened"]) == ("Count the jars", 1)
