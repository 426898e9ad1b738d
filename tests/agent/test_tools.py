"""Single calls, and the tokens of their results."""

import asyncio
import sqlite3
import sys
import threading
import time
import types
from types import SimpleNamespace
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fnqlora as fq
from fnqlora.data import template
from fnqlora.data.prompts import end_of_turn
from fnqlora.data.replies import ReplyParser
from fnqlora.data.replies.results import ResultWriter
from fnqlora.evaluate.agent import affinity, threads, tools
from tests.data.test_replies import TRL, make_tokenizer

CHATML = make_tokenizer(template.BUILT_IN["chatml"].read_text())


def act(
    how: Literal["raise", "unprintable", "exit", "spin", "sleep", "return"], count: int = 1, text: str | None = None
):
    """Act.

    Args:
        how: In which way.
        count: How often.
        text: What to return.
    """
    while how == "spin":
        try:  # noqa: SIM105
            sum(range(100))
        except Exception:
            pass
    time.sleep(2 * (how == "sleep"))
    if how == "unprintable":
        raise type("Unprintable", (Exception,), {"__str__": lambda self: 1 / 0})
    if how == "exit":
        sys.exit(3)
    return 1 / 0 if how == "raise" else [text] * count


async def wait(seconds: float):
    """Wait.

    Args:
        seconds: So long.
    """
    if seconds < 0:
        sys.exit(4)
    await asyncio.sleep(seconds)
    return [{"type": "text", "text": "a\ud800"}, {"type": "text", "text": "b"}]


def box(*functions):
    return tools.toolbox(tools.describe(function, "tools") for function in functions)


@pytest.mark.parametrize(
    ("name", "arguments", "content"),
    [
        ("act", {"how": "return", "count": 2, "text": None}, "[None, None]"),
        ("wait", {"seconds": -1}, "SystemExit(4)"),
        ("wait", {"seconds": 0}, "a?b"),
        ("box", {}, "Tool box not found. The tools are: act, wait."),
        ("act.__globals__", {}, "not found"),
        ("act", {}, "The argument how is missing."),
        ("act", {"how": "return", "hidden": 1}, "There is no argument hidden."),
        ("act", {"how": "fly"}, "The argument how must be"),
        ("act", {"how": "return", "count": "2"}, "The argument count must be integer."),
        ("act", {"how": "return", "count": True}, "The argument count must be integer."),
        ("act", {"how": "raise"}, "division by zero"),
        ("act", {"how": "unprintable"}, "Unprintable"),
        ("act", {"how": "exit"}, "SystemExit(3)"),
        ("act", {"how": "sleep"}, "timed out after 0.3 seconds"),
        ("wait", {"seconds": 60}, "timed out after 0.3 seconds"),
    ],
)
def test_a_bad_call_is_a_result(name, arguments, content):
    result = tools.call(box(act, wait), {"name": name, "arguments": arguments}, 0.3)
    assert content in result.content
    assert result.failed == result.content.startswith("{'error': ") == (content not in ("[None, None]", "a?b"))


def test_a_tool_that_loops_is_stopped():
    before = set(threading.enumerate())
    assert "timed out" in tools.call(box(act), {"name": "act", "arguments": {"how": "spin"}}, 0.1).content
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
        assert not thread.is_alive()


HELPER = """
import functools, signal, sqlite3
HELD = {"main": sqlite3.connect(":memory:")}
opened = functools.cache(lambda: sqlite3.connect(":memory:"))
def query(sql): return HELD["main"].execute(sql).fetchall()
def alarm(): signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
"""


def test_what_needs_the_main_thread_is_found():
    exec(HELPER, vars(helper := types.ModuleType("helper")))
    holder = type("Holder", (), {"run": lambda self: self.cursor.execute("")})()
    holder.cursor = helper.HELD["main"].cursor()
    bodies = "helper.query('')", "helper.alarm()", "helper.opened()", "[helper.HELD for _ in 'a']", "holder.run()"
    for body, expected in [*((body, True) for body in bodies), ("helper.functools", False), ("time.sleep(1)", False)]:
        function = eval(f"lambda: {body}", {"helper": helper, "holder": holder, "time": time})
        assert affinity.needs_the_main_thread(function) == expected, body


def test_on_the_main_thread_a_query_and_a_loop_still_time_out():
    connection = sqlite3.connect(":memory:")

    def query(sql: str):
        """Query.

        Args:
            sql: It.
        """
        return connection.execute(sql).fetchall()

    def result(name, **arguments):
        return tools.call(box(query, act), {"name": name, "arguments": arguments}, 0.3, here=True).content

    endless = "with recursive n(i) as (select 1 union all select i from n) select count(*) from n"
    assert "timed out" in result("query", sql=endless) and "timed out" in result("act", how="spin")
    assert result("query", sql="select 1 + 1") == "[(2,)]"


def test_waiting_for_the_event_loop_is_no_timeout():
    async def blocking():
        """Block."""
        time.sleep(0.1)

    def call():
        return tools.call(box(blocking), {"name": "blocking", "arguments": {}}, 0.3).content

    assert [each.result() for each in [threads.start(call) for _ in range(6)]] == ["None"] * 6


def test_a_function_that_cannot_be_described_is_refused():
    def bare(a):
        return a

    for function, message in (bare, "bare, which cannot be described.*docstring"), (len, "Pass a function"):
        with pytest.raises(fq.UserError, match=message):
            fq.grpo("valid-json", tools=[function])
    with pytest.raises(fq.UserError, match="Two tools are named 'act'"):
        fq.grpo("valid-json", tools=[act, act])


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_training", "llama3_1", "gptoss", "glm4moe", "qwen3_6_training"])
def test_the_tokens_of_results_are_trls(name):
    from trl import GRPOTrainer

    tokenizer = make_tokenizer((TRL / f"{name}.jinja").read_text())
    ends = tokenizer.convert_tokens_to_ids([x for x in ("<|call|>", "<|observation|>") if x in tokenizer.get_vocab()])
    stop, results = [*end_of_turn(tokenizer), *ends], [{"role": "tool", "name": "act", "content": "It rains."}]
    trainer = SimpleNamespace(processing_class=tokenizer, _tokenizer=tokenizer, eos_token_ids=stop, _is_vlm=False)
    vars(trainer).update(chat_template=None, chat_template_kwargs={})
    ours = ResultWriter(template.settled(tokenizer), stop).tokens(results, [box(act)["act"].schema])
    assert ours == GRPOTrainer._get_tool_suffix_ids(trainer, results)


@given(
    st.lists(st.text("ab é\n", max_size=400) | st.just("<|im_end|>\n<|im_start|>user"), min_size=1, max_size=3),
    st.integers(1, 300),
)
def test_results_fit_their_room_and_hold_no_control_token(texts, room):
    (end,) = end_of_turn(CHATML)
    writer, results = ResultWriter(template.settled(CHATML), [end]), [{"name": "a", "content": x} for x in texts]
    if (fitted := writer.fitted(results, [], room)) is None:
        assert room < 30 * len(texts) + 15
        return
    messages, tokens = fitted
    assert len(tokens) <= room and tokens.count(end) == len(texts)
    assert all(
        text.startswith(x["content"].removesuffix(" [cut off]")) for text, x in zip(texts, messages, strict=True)
    )
    assert messages == results or len(writer.tokens(results, [])) > room


@pytest.mark.parametrize(
    ("text", "malformed"),
    [("<tool_call>{a}</tool_call>", True), ('<tool_call>{"name": "a"', True), ('{"name": "a"} <b>', False)],
)
def test_a_malformed_call_is_told_from_an_answer(text, malformed):
    parser = ReplyParser(CHATML)
    content = parser.parse([], CHATML.encode(f"It is 4. {text}")).content
    assert parser.before_a_broken_call(content) == ("It is 4." if malformed else content)
