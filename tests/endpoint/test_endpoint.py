import asyncio
import json
import resource
import socket
import sqlite3
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import agents as openai_agents
import httpx
import lightning as L
import openai
import psutil
import pytest

from lightning_rollout import Agent, Endpoint, TransformersEngine, make_algorithm
from lightning_rollout.data.packing import chains
from lightning_rollout.errors import EngineError, InputError
from tests import tiny
from tests.runs import fit, make_module
from tests.support import agents, chats
from tests.support.agents import make_agent_module
from tests.support.episodes import assert_is_the_plain_gradient, contents, play
from tests.support.openai_agent import TOOLS, with_the_openai_client
from tests.support.paths import FORMATS
from tests.support.replies import CALL, END, THINKS
from tests.support.serving import KEY, QUESTION, Outside, serve, wait_for


async def with_the_agents_sdk(row, base_url, api_key):
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        model = openai_agents.OpenAIChatCompletionsModel("gpt", client)
        agent = openai_agents.Agent("adder", "w5", model=model, tools=[openai_agents.function_tool(agents.add)])
        try:
            await openai_agents.Runner.run(agent, row["prompt"])
        except openai_agents.ModelBehaviorError:  # it called a tool that is not there
            return -1


@pytest.mark.parametrize("agent", [with_the_openai_client, with_the_agents_sdk])
def test_an_unmodified_agent_trains_on_vllm(vllm_engine, agent):
    openai_agents.set_tracing_disabled(True)
    run = play(vllm_engine, data={"prompts_per_step": 6}, workflow=Agent(agent), num_generations=8)
    assert run.metrics[0]["episodes/failed_ratio"] == 0 and "3" in contents(run, "tool")
    assert any(len(chain) > 1 for episode in run.episodes for chain in chains(episode.turns))
    assert_is_the_plain_gradient(run)


def test_an_agent_gets_thinking_apart_and_its_next_call_goes_on_from_the_sampled_ids(scripted_engine):
    def agent(row, base_url, api_key):
        outside = Outside(base_url, api_key)
        first = outside.chat(tools=TOOLS).choices[0].message
        result = {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "3"}
        deltas = [one.choices[0].delta for one in outside.chat([*QUESTION, first, result], tools=TOOLS, stream=True)]
        seen.append((first.reasoning_content, first.content, deltas[-1].reasoning_content, deltas[1].content))
        return 1

    seen, replies = [], [f"{THINKS}Adding.\n{CALL}{END}", f"{THINKS}It is 3.{END}"]
    rollout = {"workflow": Agent(agent), "reward_funcs": None}
    run = scripted_engine.run(chats.make_tokenizer("qwen3"), replies, {"train": [{"prompt": "?"}]}, rollout)
    assert seen == [("maybe 5", "Adding.", "maybe 5", "It is 3.")] * 2
    assert [len(chains(episode.turns)) for episode in run.episodes] == [1, 1]


def test_a_key_stands_for_one_episode_and_ends_with_it(transformers_engine):
    earlier = []

    def agent(row, base_url, api_key):
        outside = Outside(base_url, api_key)
        for _ in range(row["number"] + 1):
            outside.chat()
        if row["number"] == 1:
            assert Outside(base_url, earlier[0]).http.get("/v1/models").status_code == 401
            with pytest.raises(openai.BadRequestError, match="used its 2 turns"):
                outside.chat()
        earlier.append(api_key)

    run = play(
        transformers_engine, data={"shuffle": False, "prompts_per_step": 1}, steps=2, workflow=Agent(agent), max_turns=2
    )
    assert [len(episode.turns) for episode in run.episodes] == [1] * 4 + [2] * 4
    assert [episode.finish_reason == "length" for episode in run.episodes[4:]] == [True] * 4


def test_outside_calls_of_every_kind_reach_the_loss_as_they_were_sampled(engine):
    def agent(outside):
        assert [model.id for model in outside.client.models.list()] == ["policy"]
        several = outside.chat(n=3, logprobs=True, temperature=0, max_completion_tokens=5)
        chunks = list(outside.chat(stream=True, stream_options={"include_usage": True}))
        text = outside.client.completions.create(model="any", prompt="w4 w5", max_tokens=3)
        reply = {"role": "assistant", "content": several.choices[0].message.content}
        follow_up = outside.chat([*QUESTION, reply, *QUESTION])
        episodes = [[f"{several.id}:0", follow_up.id], [f"{several.id}:2"], [chunks[0].id], [text.id]]
        for run, ids in enumerate(episodes):
            assert outside.feedback(ids, reward=run, run=run).json() == {"status": "success"}
        before = outside.metrics()
        assert outside.commit().json() == {"status": "success", "groups": 1, "episodes": 4}
        return several, chunks, text, before

    run = serve(engine, agent)
    (several, chunks, text, metrics), episodes = run.result, run.episodes
    assert [(episode.reward, len(episode.turns)) for episode in episodes] == [(0, 2), (1, 1), (2, 1), (3, 1)]
    assert [one.logprob for one in several.choices[2].logprobs.content] == episodes[1].turns[0].logprobs
    assert "".join(one.choices[0].delta.content or "" for one in chunks[:-1]) == episodes[2].text
    assert chunks[-1].usage.completion_tokens == episodes[2].num_tokens
    assert (text.choices[0].text, episodes[3].turns[0].prompt_ids) == (episodes[3].text, [tiny.BOS, 10, 11])
    assert metrics["total_experience_count"] == metrics["rollout/model_0/total_request_count"] == 6
    assert (metrics["uncommitted_episode_count"], metrics["rollout/model_0/model_version"]) == (4, 0)
    assert_is_the_plain_gradient(run)


def test_streams_stop_strings_and_streamed_tool_calls(engine):
    def agent(outside):
        pieces, endless = [], {"model": "any", "messages": QUESTION, "n": 128}
        for chunk in outside.chat(stream=True, n=128, stop=["w1", "w2"]):
            pieces += [choice.delta.content for choice in chunk.choices if choice.delta.content]
        with outside.client.chat.completions.stream(**endless, tools=TOOLS) as stream:
            choices = stream.until_done().current_completion_snapshot.choices
        outside.reward_group("task")
        outside.commit()
        return pieces, choices

    module = agents.make_agent_module()
    pieces, choices = serve(engine, agent, module=module).result
    assert pieces and not any("w1" in piece or "w2" in piece for piece in pieces)
    calls = [call.function for one in choices if one.finish_reason == "tool_calls" for call in one.message.tool_calls]
    assert calls and all(
        json.loads(call.arguments) == ({"a": 1, "b": 2} if call.name == "add" else {}) for call in calls
    )


def test_requests_wait_while_the_engine_sleeps_and_late_feedback_is_trained_as_stale(transformers_engine):
    training, asked = threading.Event(), threading.Event()

    class Pause(L.Callback):
        def on_train_batch_start(self, *_):
            training.set()
            asked.wait(30)

    def agent(outside):
        outside.reward_group("first")
        outside.reward_group("late")
        assert outside.commit(task_ids=["first"]).json()["groups"] == 1
        assert training.wait(30)
        with ThreadPoolExecutor(3) as threads:
            waiting = [threads.submit(outside.chat) for _ in range(3)]
            refused = wait_for(lambda: [one for one in waiting if one.done()])
            assert [type(one.exception()) for one in refused] == [openai.RateLimitError]
            assert outside.metrics()["rollout/model_0/total_request_count"] == 4
            asked.set()
        for run, reply in enumerate(one.result() for one in waiting if one not in refused):
            outside.feedback([reply.id], "waited", reward=run)
        outside.commit()

    run = serve(transformers_engine, agent, 3, {"max_requests": 2}, callbacks=[Pause()])
    groups = [batch.groups[0] for _, batch in run.batches]
    assert [(one.prompt.content, one.episodes[0].turns[0].version) for one in groups] == [
        ("first", 0),
        ("late", 0),
        ("waited", 1),
    ]
    assert [metrics["weights/staleness"] for metrics in run.metrics] == [0, 1, 1]


def test_a_call_whose_client_has_gone_is_stopped_and_not_recorded(transformers_engine, monkeypatch):
    async def stuck_on_long_prompts(request, watch):
        try:
            await asyncio.sleep(600 * (len(request.prompt_ids) > 10))
        except asyncio.CancelledError:
            stopped.set()
            raise
        return await generate(request, watch)

    def agent(outside):
        with pytest.raises(openai.APITimeoutError):
            outside.chat(QUESTION * 5, timeout=0.3)
        assert stopped.wait(30) and outside.metrics()["total_experience_count"] == 0
        outside.reward_group("task")
        outside.commit()

    generate, stopped = transformers_engine.generate, threading.Event()
    monkeypatch.setattr(transformers_engine, "generate", stuck_on_long_prompts)
    serve(transformers_engine, agent)


def test_bad_requests_get_openais_errors_and_change_nothing(transformers_engine):
    def image(url):
        return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}

    def calling(arguments):
        call = {"id": "1", "function": {"name": "add", "arguments": arguments}}
        return {"messages": [*QUESTION, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "3"}]}

    def agent(outside):
        def refusal(path="/v1/chat/completions", body=None, **options):
            sent = options or {"json": {"messages": QUESTION} | body}
            response = outside.http.post(path, **sent)
            return response.status_code, response.json()["error"]["message"]

        call = outside.chat().id
        feedback = {"reward": 1, "task_id": "task", "msg_ids": [call]}
        with socket.create_server(("127.0.0.1", 0)) as bait:
            bait.settimeout(0.1)
            found = [
                (400, "nothing is fetched", refusal(body=image(f"http://127.0.0.1:{bait.getsockname()[1]}/a.png"))),
                (400, "nothing is fetched", refusal(body=image(__file__))),
                (400, "no processor", refusal(body=image("data:image/png;base64,AAAA"))),
                (
                    400,
                    "messages.0",
                    refusal(body={"messages": [{"role": "user", "content": [{"type": "image", "path": "a"}]}]}),
                ),
                (400, "maximum context length", refusal(body={"messages": QUESTION * 80, "stream": True})),
                (400, "logit_bias", refusal(body={"logit_bias": {"5": 1}})),
                (400, "half of a character", refusal(body=calling('{"a": "\\ud83d"}'))),
                (400, "nested", refusal(body=calling("[" * 3000 + "]" * 3000))),
                (400, "n: ", refusal(body={"n": 10**6})),
                (400, "model lacks", refusal("/v1/completions", {"prompt": [10**12]})),
                (400, "Invalid JSON", refusal(content="[" * 5000)),
                (401, "key", refusal(headers={"Authorization": "Bearer wrong"})),
                (401, "key", refusal("/commit", headers={"Authorization": ""})),
                (404, "Not Found", refusal("/v1/embeddings", {})),
                (413, "10000 bytes", refusal(content=" " * 10_001)),
                (413, "10000 bytes", refusal(content=iter([b" " * 6000] * 2))),
                (400, "reward", refusal("/feedback", content=json.dumps(feedback | {"reward": float("nan")}))),
                (400, "reward", refusal("/feedback", feedback | {"reward": -1e200})),
                (404, "['nothing']", refusal("/feedback", feedback | {"msg_ids": [call, "nothing"]})),
                (409, call, refusal("/feedback", feedback | {"msg_ids": [call, call]})),
                (404, "['task']", refusal("/commit", {"task_ids": ["task"]})),
            ]
            with pytest.raises(TimeoutError):
                bait.accept()
        assert outside.feedback([call]).status_code == 200
        found.append((409, call, refusal("/feedback", feedback)))
        assert httpx.get(outside.http.base_url.join("/health")).json() == {"status": "ok"}
        outside.reward_group("task", size=1)
        outside.commit()
        return found

    run = serve(transformers_engine, agent, endpoint={"max_body_bytes": 10_000})
    assert [got for status, words, got in run.result if got[0] != status or words not in got[1]] == []
    assert len(run.episodes) == 2


def test_by_default_it_listens_on_loopback_with_a_private_key(transformers_engine):
    def agent(outside):
        assert outside.http.base_url.host == "127.0.0.1" and outside.commit().status_code == 401
        outside = Outside(str(outside.client.base_url).rstrip("/"), Path("api_key").read_text())
        outside.reward_group("task")
        outside.commit()

    serve(transformers_engine, agent, endpoint={"api_key": None})
    assert {stat.S_IMODE(Path(name).stat().st_mode) for name in ("api_key", "experiences.sqlite")} == {0o600}


def test_a_port_in_use_is_refused_before_an_engine_starts():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="cannot listen"):
        fit("transformers", data={"train": Endpoint(port=taken.getsockname()[1])})
    assert not list(Path().glob("engine-*.log"))


def test_a_new_run_trains_on_a_released_versions_store_whatever_it_holds(transformers_engine):
    """Another model sampled its three groups, at a step 0 of its own."""
    with closing(sqlite3.connect("experiences.sqlite")) as database:
        database.executescript((FORMATS / "store-1-served.sql").read_text())
        database.executescript("UPDATE rollout_episodes SET reward = -1e200 WHERE id IN (3, 5, 6)")
    data = {"train": Endpoint(port=0, api_key=KEY), "prompts_per_step": 1}
    with pytest.warns(UserWarning, match="not trained on, since its reward is beyond"):
        run = fit(transformers_engine, make_module(), data, {"reward_funcs": None}, max_steps=3)
    assert [episode.reward for episode in run.episodes] == [0, 1, None, 1, None, None]
    assert run.metrics[0]["weights/staleness"] == 1 and run.gradients[0].any()


def test_a_request_that_the_engine_cannot_serve_fails_alone_unless_all_do(transformers_engine, monkeypatch):
    async def failing(request, watch):
        if len(request.prompt_ids) > 10 or is_broken.is_set():
            raise EngineError("no luck")
        return await generate(request, watch)

    def agent(outside):
        with pytest.raises(openai.InternalServerError, match="no luck"):
            outside.chat(QUESTION * 5)
        outside.reward_group("task")
        outside.commit()

    def breaking_agent(outside):
        outside.chat()
        is_broken.set()
        with pytest.raises(openai.InternalServerError):
            outside.chat()

    generate, is_broken = transformers_engine.generate, threading.Event()
    monkeypatch.setattr(transformers_engine, "generate", failing)
    assert len(serve(transformers_engine, agent).episodes) == 2
    with pytest.raises(EngineError, match="no luck"):
        serve(transformers_engine, breaking_agent, endpoint={"store": "sqlite:///other.db"})


def test_its_engine_is_restarted_while_it_serves_and_a_request_that_kills_it_fails_alone(monkeypatch):
    async def killing(request, watch):
        if len(request.prompt_ids) > 10:
            psutil.Process(engine.process.pid).children()[0].kill()
        return await generate(request, watch)

    def agent(outside):
        outside.reward_group("before")
        with pytest.raises(openai.InternalServerError, match="died 2 times"):
            outside.chat(QUESTION * 5)
        outside.reward_group("after")
        outside.commit()

    engine = TransformersEngine(max_restarts=2)
    generate = engine.generate
    monkeypatch.setattr(engine, "generate", killing)
    with pytest.warns(UserWarning, match="started again"):
        run = serve(engine, agent, steps=2)
    assert [batch.groups[0].prompt.content for _, batch in run.batches] == ["before", "after"]


CROWD = """
import resource, socket, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
clients = [socket.create_connection(("127.0.0.1", int(sys.argv[1]))) for _ in range(1100)]
for client in clients:
    client.sendall(b"GET /health HTTP/1.1\\r\\nHost: here\\r\\n\\r\\n")
print(sum(client.recv(1024).startswith(b"HTTP/1.1 200") for client in clients), flush=True)
sys.stdin.read()
"""


def test_more_clients_than_the_process_has_files_wait_their_turn(transformers_engine):
    class Saves(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.save_checkpoint("crowded.ckpt")
            saved.set()

    def agent(outside):
        command = [sys.executable, "-c", CROWD, str(outside.http.base_url.port)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as crowd:
            answered = int(crowd.stdout.readline())
            outside.reward_group("task")
            outside.commit()
            assert saved.wait(120)
        return answered

    saved, limits = threading.Event(), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        assert serve(transformers_engine, agent, callbacks=[Saves()]).result == 1100
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_committed_groups_go_through_the_transform_and_the_advantage_function(transformers_engine):
    def agent(outside):
        for task in ("kept", "spam"):
            outside.reward_group(task)
        outside.commit()

    def without_spam(group):
        return None if "spam" in group.prompt.text else group

    algorithm = make_algorithm("grpo", group_advantage=lambda group, rewards: [reward + 5 for reward in rewards])
    module = make_agent_module(algorithm=algorithm)
    run = serve(transformers_engine, agent, steps=2, module=module, rollout={"group_transform": without_spam})
    assert [len(batch.groups) for _, batch in run.batches] == [1, 0]
    assert [episode.advantage for episode in run.episodes] == [5, 6]
