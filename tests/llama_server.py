"""llama.cpp's server, started on the loopback address for one file."""

import contextlib
import json
import socket
import subprocess
import tempfile
import time
import urllib.request


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def serving(command, port, ready, **options):
    """Gives the function that sends JSON to a path of the server, and returns its answer."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path, **body):
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(f"http://127.0.0.1:{port}/{path}", data, {"Content-Type": "application/json"})
        return json.load(opener.open(request, timeout=600))

    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, **options)
        try:
            while process.poll() is None:
                with contextlib.suppress(OSError):
                    ask(ready)
                    break
                time.sleep(0.1)
            assert process.poll() is None, log.seek(0) or log.read()[-3000:]
            yield ask
        finally:
            process.terminate()
            process.wait()


def llama_server(file):
    port = free_port()
    options = "--host", "127.0.0.1", "--port", port, "--jinja", "--ctx-size", 1024, "--parallel", 1, "--threads", 1
    return serving(["llama-server", "--model", file, *options], port, "health")


def chat(ask, turns, max_tokens=48):
    """The greedy reply, and why it ended."""
    (choice,) = ask("v1/chat/completions", messages=turns, temperature=0, max_tokens=max_tokens)["choices"]
    return choice["message"]["content"].strip(), choice["finish_reason"]
