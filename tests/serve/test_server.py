"""OpenAI's own client, against a real process."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import jsonschema
import openai
import pytest
import torch
import trl

import fnqlora as fq
from fnqlora.cli import main
from tests import families, helpers
from tests.data.tiny import chat, make_tokenizer
from tests.evaluate.test_schemas import SCHEMA

QWEN3 = (Path(trl.__file__).parent / "chat_templates" / "qwen3.jinja").read_text()
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
CALLING = [*chat("C"), {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "7"}]
ROWS = [
    {"messages": chat("A", "yes, Zoë!")},
    {"messages": [*chat("B"), {"role": "assistant", "reasoning_content": "Hm.", "content": "no"}]},
    {"messages": CALLING[:2], "tools": [TOOL]},
]
ENDLESS = {"model": "model", "prompt": "x", "max_tokens": 30_000}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Two runs over one base, of which the first knows its rows by heart."""
    folder, tokenizer = tmp_path_factory.mktemp("served"), make_tokenizer(QWEN3)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "max_position_embeddings": 32768}
    model = families.save(
        "llama2", folder / "model", vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **sizes
    )
    tokenizer.save_pretrained(model)
    rows, other = (
        helpers.write_jsonl(folder / "rows.jsonl", ROWS),
        helpers.write_jsonl(folder / "x.jsonl", [{"x": "a", "y": "b"}]),
    )
    common = f"train --model {model} --device cpu --optim.lr 0.01"
    by_heart = "--max-steps 200 --lora.rank 16 --lora.targets all-linear lm_head"
    main(f"{common} --data.path {rows} {by_heart} --out {folder}/one".split())
    templates = "--data.prompt Say:{x} --data.completion {y}"
    main(f"{common} --data.path {other} {templates} --max-steps 3 --out {folder}/two".split())
    return folder


@contextlib.contextmanager
def serving(*arguments, key=""):
    with mock.patch.dict(os.environ, FNQLORA_API_KEY=key):
        process = helpers.start("-m", "fnqlora", "serve", *arguments, "--port", 0, "--device", "cpu")
    try:
        url = next(found[0] for line in process.stdout if (found := re.search(r"http://\S+", line)))
        yield openai.OpenAI(base_url=url, api_key=key or "none", max_retries=0, timeout=120)
        process.send_signal(signal.SIGTERM)
        output = helpers.finish(process, timeout=60)
        assert "Traceback" not in output and not (key and key in output), output
    finally:
        process.kill()


@pytest.fixture(scope="module")
def client(folder):
    with serving(folder / "one", folder / "two", folder / "model", "--max-requests", 9) as client:
        yield client


def raw(client, method="POST", path="/v1/completions", body=None, **headers):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=60)) as connection:
        connection.request(method, path, body, {name.replace("_", "-"): value for name, value in headers.items()})
        response = connection.getresponse()
        assert not response.getheader("Access-Control-Allow-Origin")
        return response.status, json.loads(response.read())


def ask(client, text, model="one", **options):
    """The same whole and streamed."""
    request = {"model": model, "messages": chat(text) if isinstance(text, str) else text, "max_tokens": 90} | options
    whole = client.chat.completions.create(**request)
    *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    choice, deltas = whole.choices[0], [chunk.choices[0].delta for chunk in chunks]
    for field in "content", "reasoning_content":
        assert "".join(getattr(x, field, None) or "" for x in deltas) == (getattr(choice.message, field, None) or "")
    calls = [call.function.model_dump() for delta in deltas for call in delta.tool_calls or ()]
    assert calls == [call.function.model_dump() for call in choice.message.tool_calls or ()]
    assert last.usage == whole.usage and [x.choices[0].finish_reason for x in chunks if x.choices[0].finish_reason] == [
        choice.finish_reason
    ]
    return whole


def test_content_reasoning_and_calls_are_apart(client):
    assert [model.id for model in client.models.list()] == ["one", "two", "model"]
    plain, reasoned, called = (
        ask(client, "A").choices[0],
        ask(client, "B").choices[0],
        ask(client, "C", tools=[TOOL]).choices[0],
    )
    assert (plain.message.content, plain.finish_reason) == ("yes, Zoë!", "stop")
    assert (reasoned.message.reasoning_content, reasoned.message.content) == ("Hm.", "no")
    (call,) = called.message.tool_calls
    assert (call.function.name, call.function.arguments, called.finish_reason) == ("f", '{"x": 1}', "tool_calls")
    answered = [*chat("C"), called.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "7"}]
    expected = make_tokenizer(QWEN3).apply_chat_template(CALLING, [TOOL], add_generation_prompt=True, return_dict=False)
    assert ask(client, answered, tools=[TOOL], max_tokens=2).usage.prompt_tokens == len(expected)
    assert ask(client, "A", tools=[TOOL], tool_choice="none").choices[0].message.content == "yes, Zoë!"


@pytest.mark.parametrize("name", ["two", "model"])
def test_each_model_answers_as_generate_does(name, client, folder, cli, tmp_path):
    rows = helpers.write_jsonl(tmp_path / "a.jsonl", [{"x" if name == "two" else "prompt": "Hi"}])
    flags = "--max-new-tokens", 20, "--temperature", 0.8, "--top-p", 0.9, "--seed", 5, "--quantize", "nf4"
    cli("generate", folder / name, "--data.path", rows, "--to", tmp_path / "b.jsonl", *flags)
    found = [
        ask(client, "Hi", name, max_tokens=20, temperature=0.8, top_p=0.9, seed=seed).choices[0] for seed in (5, 6)
    ]
    assert (
        found[0].message.content
        == json.loads((tmp_path / "b.jsonl").read_text())["prediction"]
        != found[1].message.content
    )


def test_log_probabilities_are_peft_s(client, folder, tmp_path):
    model, base = fq.load(folder / "model", device="cpu")
    model, lora = fq.load_adapter(folder / "two", model)
    prompt, reference = [5, 6, 7], helpers.in_peft(folder / "model", model, base, lora, tmp_path)
    tokens = fq.generate(model, base, lora, [prompt], max_new_tokens=5)[0]
    with torch.no_grad():
        expected = helpers.stock_logits(reference, [prompt + tokens])[2:-1].log_softmax(1).topk(3).values
    whole = client.completions.create(model="two", prompt=[prompt, [9]], max_tokens=5, logprobs=3)
    found = whole.choices[0].logprobs
    assert found.token_logprobs == pytest.approx(expected[:, 0].tolist(), abs=1e-4)
    assert [list(each.values()) for each in found.top_logprobs] == [
        pytest.approx(x, abs=1e-4) for x in expected.tolist()
    ]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.choices[1].finish_reason) == (
        4,
        10,
        "length",
    )
    entries = ask(client, "A", logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert bytes(x for entry in entries for x in entry.bytes).decode().endswith("yes, Zoë!")
    assert all(entry.logprob == entry.top_logprobs[0].logprob > entry.top_logprobs[1].logprob for entry in entries)


def test_a_stop_ends_the_reply_before_it_and_a_near_miss_is_not_lost(client):
    whole = ask(client, "A")
    stopped = ask(client, "A", stop=["Zoe", ", Z"])
    assert (stopped.choices[0].message.content, stopped.choices[0].finish_reason) == ("yes", "stop")
    assert stopped.usage.completion_tokens == whole.usage.completion_tokens - 5
    assert ask(client, "A", stop="ë!?").choices[0].message.content == "yes, Zoë!"


@pytest.mark.parametrize("begun", ["yes,", "yes, "])
def test_a_reply_that_the_client_began_goes_on_from_there(begun, client):
    assert begun + ask(client, chat("A", begun)).choices[0].message.content == "yes, Zoë!"


def test_replies_fit_a_schema(client):
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA, "strict": True}}
    found = client.completions.create(model="two", prompt="a", max_tokens=400, extra_body={"response_format": wanted})
    jsonschema.validate(json.loads(found.choices[0].text), SCHEMA)
    reply = ask(client, "B", response_format=wanted, max_tokens=400).choices[0].message
    assert reply.reasoning_content == "Hm." and not jsonschema.validate(json.loads(reply.content), SCHEMA)


def test_clients_at_once_get_what_each_gets_alone(client):
    def answer(n):
        drawn = {"temperature": 1, "seed": n} if n % 4 else {}
        options = {"model": ["one", "two"][n % 2], "messages": chat("hello " * n + "!"), "max_tokens": 30 + 9 * n}
        return client.chat.completions.create(**options, **drawn, logprobs=n == 3).choices[0].message

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(answer, range(8))) == list(map(answer, range(8)))


@pytest.mark.parametrize(
    ("change", "status", "param"),
    [
        ({"n": 2}, 400, "n"),
        ({"logit_bias": {"5": 1}}, 400, "logit_bias"),
        ({"presence_penalty": 1}, 400, "presence_penalty"),
        ({"unheard_of": 1}, 400, "unheard_of"),
        ({"temperature": -1}, 400, "temperature"),
        ({"temperature": "hot"}, 400, "temperature"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"max_tokens": 32768}, 400, "messages"),
        ({"messages": chat("x" * 40_000)}, 400, "messages"),
        ({"messages": chat("x" * 2_000_000)}, 400, "messages"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "king", "content": "a"}]}, 400, "messages"),
        ({"messages": [{"role": "user"}]}, 400, "messages"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]},
            400,
            "messages",
        ),
        ({"messages": [{"role": "user", "content": "a", "images": ["x"]}]}, 400, "messages"),
        ({"messages": chat("\ud800")}, 400, None),
        ({"tools": [TOOL], "tool_choice": "required"}, 400, "tool_choice"),
        ({"tools": [{"type": "function"}]}, 400, "messages"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}},
            400,
            "response_format",
        ),
        ({"top_logprobs": 2}, 400, "top_logprobs"),
        ({"model": None}, 400, "model"),
        ({"model": "gpt-4"}, 404, "model"),
        ({"n": 1, "presence_penalty": 0.0, "user": "me", "stop": None, "max_tokens": 1}, 200, None),
    ],
    ids=lambda x: ascii(x)[:50],
)
def test_a_bad_request_gets_openai_s_error(change, status, param, client):
    found, body = raw(
        client, path="/v1/chat/completions", body=json.dumps({"model": "one", "messages": chat("A")} | change)
    )
    assert found == status and (
        status == 200 or (body["error"]["param"] == param and len(body["error"]["message"]) < 400)
    )


def test_pages_and_large_or_broken_bodies_are_kept_out(client):
    good, port = json.dumps(ENDLESS | {"max_tokens": 1}), client.base_url.port
    assert client.base_url.host == "127.0.0.1" and raw(client, body=good, Host=f"localhost:{port}")[0] == 200
    for headers in (
        {"Origin": "http://localhost:1"},
        {"Origin": "null"},
        {"Host": "page.test", "Origin": "http://page.test"},
    ):
        assert raw(client, body=good, **headers)[0] == raw(client, "GET", "/v1/models", **headers)[0] == 403
    assert raw(client, Content_Length=str(10**10))[0] == raw(client, body=iter([b" " * 2**20] * 4 + [b" "]))[0] == 413
    for body in "{", "[]", "[" * 100_000, json.dumps(ENDLESS | {"prompt": [10**6]}):
        assert raw(client, body=body)[0] == 400
    assert raw(client, "GET", "/docs")[1]["error"]["type"] == "invalid_request_error"


@pytest.mark.parametrize("stream", [False, True])
def test_the_queue_is_limited_and_a_client_that_leaves_frees_its_place(stream, client):
    def becomes(status):
        for _ in range(100):
            if raw(client, body=json.dumps(ENDLESS | {"max_tokens": 1}))[0] == status:
                return True
            time.sleep(0.02)

    digits = {"type": "json_schema", "json_schema": {"schema": {"type": "array", "minItems": 20_000}}}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", client.base_url.port)) as connection:
        request = ENDLESS | {"prompt": ["x"] * 9, "stream": stream, "response_format": digits}
        connection.request("POST", "/v1/completions", json.dumps(request))
        time.sleep(2)
        assert becomes(429)
    assert becomes(200)


def test_another_address_needs_a_key_and_a_key_is_checked(folder, cli, monkeypatch):
    monkeypatch.setenv("FNQLORA_API_KEY", " ")
    for host in "0.0.0.0", "::", "":
        assert "FNQLORA_API_KEY" in cli("serve", folder / "one", "--host", host, fails=True)
    with serving(folder / "two", key="sésame".encode().hex()) as client:
        assert client.models.retrieve("two").id == "two"
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").completions.create(model="two", prompt="a")
        assert raw(client, "GET", "/v1/models")[0] == raw(client, Authorization="Bearer é")[0] == 401


def test_what_cannot_be_served_together_is_refused(folder, flags, cli, tmp_path):
    cli("train", *flags, "--out", tmp_path / "other")
    cli("train", *flags, "--quantize", "none", "--out", tmp_path / "dense")
    for runs, message in {
        (folder / "one", tmp_path / "other"): "different bases",
        (tmp_path / "dense", tmp_path / "other"): "--quantize",
        (folder / "one", folder / "one"): "named twice",
    }.items():
        assert message in cli("serve", *runs, "--port", 0, fails=True)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --port" in cli("serve", folder / "one", "--port", taken.getsockname()[1], fails=True)
