"""The plainest training loop for a PEFT model, over the steps that `harness.in_step_order` wrote."""

import json

import gate
import torch


def train(model, examples, micro_batch, device):
    adapter = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(adapter, 3e-4, weight_decay=0, fused=True)
    loss = float("nan")
    for step in json.loads(examples.read_text()):
        gate.wait(loss)
        loss = 0
        step.sort(key=lambda example: len(example[0]))  # the least padding
        targets = sum(sum(mask) for _, mask in step)
        for start in range(0, len(step), micro_batch):
            ids, mask = (
                torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, x)), batch_first=True).to(device)
                for x in zip(*step[start : start + micro_batch], strict=True)
            )
            # Padding is at the end, so no attention mask is needed, and the fused causal kernel runs.
            part = model(ids, labels=ids.masked_fill(~mask, -100), num_items_in_batch=targets, use_cache=False).loss
            part.backward()
            loss += part.detach()
        torch.nn.utils.clip_grad_norm_(adapter, 1.0)
        optimizer.step()
        optimizer.zero_grad()
