"""The HTML report, in a real browser."""

import shutil
from itertools import pairwise
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from lightning_rollout.monitoring.report.history import History
from lightning_rollout.monitoring.report.page import write_page
from lightning_rollout.records import Episode, Group, Prompt
from tests import tiny
from tests.runs import fit

MARKUP = '</div><script>document.title="ran"</script><img src=x onerror=alert(1)> &amp; {{ 7 * 7 }}'
OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture
def show():
    """For one test, since Playwright keeps an event loop running in this thread."""
    path = shutil.which("chromium") or shutil.which("google-chrome")
    assert path, "These tests need Chromium."
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=OFFLINE) as browser:

        def opened(file):
            page, requests = browser.new_page(), []
            page.on("request", lambda request: requests.append(request.url))
            page.goto(address := Path(file).absolute().as_uri())
            assert requests == [address]
            return page

        yield opened


def test_a_run_leaves_curves_and_episodes_and_a_resume_continues_them(transformers_engine, show):
    options = {"data": {"val": tiny.make_rows(2)}, "num_sanity_val_steps": -1}
    fit(transformers_engine, **options).trainer.save_checkpoint("a.ckpt")
    run = fit(transformers_engine, ckpt_path="a.ckpt", max_steps=3, **options)
    assert "Finished at step 2" in show("report-1.html").inner_text("#status")
    page = show("report.html")
    titles = ["Reward", "Tokens in an episode", "Mean logprob gap", "Seconds by phase"]
    assert page.locator("figcaption").all_inner_texts() == titles
    points = page.locator("figure").first.locator("circle title").all_text_contents()
    assert [text.split()[-1] for text in points if "training" in text] == ["1", "2", "3"]
    assert f"training: {run.metrics[-1]['reward']:.4g} at step 3" in points
    best, episode = max(run.episodes[:4], key=lambda one: one.reward), page.locator(".episode").first
    assert not episode.locator(".text").is_visible()
    episode.locator("summary").click()
    assert episode.locator(".text").inner_text() == best.text
    assert episode.locator(".reward").inner_text() == f"{best.reward:.3g}"


def test_a_run_that_fails_leaves_its_report_and_says_why(transformers_engine, show):
    def short(completions, trainer_state):
        return [1] * (len(completions) - trainer_state.global_step)

    with pytest.raises(RuntimeError):
        fit(transformers_engine, rollout={"reward_funcs": short})
    status = show("report.html").inner_text("#status")
    assert "Stopped at step 1" in status and "RewardError: Reward 'short' must return" in status


def test_text_stays_text(show):
    calls = [{"function": {"name": "f", "arguments": {"a": "<b>"}}}]
    messages = [{"role": MARKUP, "content": None, "tool_calls": calls}, {"role": "tool", "content": MARKUP + "\ud800"}]
    episodes = [Episode([], MARKUP, {MARKUP: 1.0}, reward=1.0), Episode([], "", messages=messages, failure=MARKUP)]
    (history := History()).add_groups("train", 0, [Group(Prompt(0, MARKUP, {}, [], source=MARKUP), episodes)])
    write_page(Path("a.html"), history, MARKUP, MARKUP)
    page = show("a.html")
    assert page.title() == MARKUP and page.locator("script, img, .text b").count() == 0
    call = '{"name": "f", "arguments": {"a": "<b>"}}'
    assert page.locator(".text").all_text_contents() == [MARKUP, MARKUP, call, f"{MARKUP}?", MARKUP]
    assert page.locator(".reward").all_inner_texts() == ["1", "unscored"]


def test_a_long_run_gives_a_page_of_bounded_size():
    history, group = History(), Group(Prompt(0, "p", {}, []), [Episode([], "x" * 100_000, reward=0.0)] * 20)
    for step in range(5000):
        history.add_metrics(step, {"reward": step if step else float("nan"), "time/train": 1.0})
        history.add_groups("train", step, [group])
    steps = list(history.rollouts["train"])
    assert (len(steps), steps[0], steps[-1]) == (16, 0, 4999)
    assert max(later - earlier for earlier, later in pairwise(steps)) < 5000 / 5
    write_page(Path("a.html"), history, "", "")
    assert Path("a.html").stat().st_size < 1_000_000 and "nan" not in Path("a.html").read_text()
