import asyncio
import dataclasses

import pytest
import torch

from fnqlora.console import Console
from fnqlora.core.generation import RunningBatch
from fnqlora.runs.run import Run
from fnqlora.runs.trained import open_model
from fnqlora.serve.protocol import CompletionRequest
from fnqlora.serve.refusal import Refusal
from fnqlora.serve.scheduler import Scheduler, Ticket
from fnqlora.serve.served import Served


def test_after_a_failure_or_a_cancelled_request_the_next_gets_the_same_answer(tiny, monkeypatch, capsys):
    options = {"revision": None, "quantize": None, "matmul": None, "skip_kernels": ()}
    trained = open_model(Run(tiny), torch.device("cpu"), "float32", **options)
    model, base = trained.open_base()
    served = Served("tiny", dataclasses.replace(trained, model=model), None, 1.0)
    scheduler = Scheduler([served], base.read(), Console())

    async def ask(cancel=False):
        ticket = Ticket(served, served.completion(CompletionRequest(prompt="a", max_tokens=9)), streams=False)
        tokens = ticket.tasks[0].sequence.new
        scheduler.submit(ticket)
        scheduler.run(lambda: ticket.error or len(tokens) >= (3 if cancel else 9))
        if cancel:
            scheduler.cancel(ticket)
        else:
            await ticket.news()
        return tokens

    expected = asyncio.run(ask())
    with monkeypatch.context() as patch, pytest.raises(Refusal, match="Generation failed"):
        patch.setattr(RunningBatch, "advance", lambda *_: 1 / 0)
        asyncio.run(ask())
    cancelled = asyncio.run(ask(cancel=True))
    assert (
        asyncio.run(ask()) == expected and cancelled == expected[:3] and "ZeroDivisionError" in capsys.readouterr().err
    )
