"""What several test files share."""

import json
import re
import socket
import subprocess
import sys
from pathlib import Path

import safetensors.torch
import torch
from torchao.quantization import NF4Tensor

import fnqlora as fq
from tests import simulator

ROOT = Path(__file__).parents[1]


def joined(tree):
    return torch.cat([x.flatten() for x in fq.tree.leaves(tree)])


def relative(a, b):
    a, b = a.detach().cpu().double(), b.detach().cpu().double()
    return float((a - b).norm() / b.norm().clamp(min=1e-30))


def assert_close(a, b, tolerance=1e-5):
    """Leaf by leaf, the norm of the difference over the norm."""
    a, b = fq.tree.named(a), fq.tree.named(b)
    assert a.keys() == b.keys()
    for name in a:
        assert a[name].shape == b[name].shape, name
        assert relative(a[name], b[name]) <= tolerance, (name, relative(a[name], b[name]))


def examples(lengths=(13, 5, 20, 2), vocabulary=96, seed=0):
    """Random sequences, and masks with uneven numbers of targets."""
    generator = torch.Generator().manual_seed(seed)
    sequences = [torch.randint(3, vocabulary, (n,), generator=generator).tolist() for n in lengths]
    return sequences, [[int(i >= n // 2) for i in range(n)] for n in lengths]


def trained_lora(model, base, seed=0):
    """An adapter with no zero matrix, so that every leaf matters."""
    generator = torch.Generator().manual_seed(seed)
    lora = fq.gather(fq.init_lora(fq.key(seed), model, base))
    return fq.tree.map(lambda x: (x + 0.05 * torch.randn(x.shape, generator=generator)).to(model.device), lora)


def gradients(model, base, lora, batch, key=None):
    return fq.value_and_grad(lambda p: fq.loss(model, base, p, batch, key))(lora)


def stock(folder, base=None, attention="eager"):
    """transformers' own model, with the dequantised weights of `base` if that is given."""
    import transformers

    sees = hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config")
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    model = auto.from_pretrained(folder, dtype=torch.float32, attn_implementation=attention)
    for name, leaf in fq.tree.named(base).items():
        if isinstance(leaf, NF4Tensor):
            dense = leaf.get_original_weight().cpu()
            name = re.sub(r"^model\.layers", "model.language_model.layers", name) if sees else name
            if name not in dict(model.named_parameters()):  # a stack of experts
                stack = model.get_parameter(name.removesuffix(".weight")).data
                stack = stack.mT if model.get_submodule(name.rsplit(".", 2)[0]).is_transposed else stack
                stack.copy_(dense.view(stack.shape))
                continue
            conv1d = hasattr(model.get_submodule(name.removesuffix(".weight")), "nf")
            model.get_parameter(name).data.copy_(dense.T if conv1d else dense)
    return model


def in_peft(folder, model, base, lora, scratch):
    """PEFT's model, loaded from our saved adapter."""
    import peft

    fq.save_adapter(scratch / "adapter", model, lora)
    result = peft.PeftModel.from_pretrained(stock(folder, base), scratch / "adapter", is_trainable=True)
    keys = peft.get_peft_model_state_dict(result, save_embedding_layers=False).keys()
    assert keys == adapter_file(scratch).keys()
    return result.eval()


def peft_leaves(model):
    """PEFT's trainable parameters under our names."""

    def rename(name):
        name = name.removeprefix("base_model.model.").partition(".default")[0]
        return name.replace("lora_embedding_", "lora_").removesuffix("_vector")

    return {rename(name): p for name, p in model.named_parameters() if p.requires_grad}


def peft_gradients(model):
    """Under our names, and in our shapes."""
    grads = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in peft_leaves(model).items()}
    for name, module in model.base_model.model.named_modules():
        if getattr(module, "num_experts", 1) > 1 and hasattr(module, "parameter_name"):
            a, b, count = grads.pop(f"{name}.lora_A"), grads.pop(f"{name}.lora_B"), module.num_experts
            name = f"{name.replace('.base_layer', '')}.{module.parameter_name}"
            grads[f"{name}.lora_A"] = a.view(count, -1, a.shape[1])
            grads[f"{name}.lora_B"] = b.view(len(b), -1, count).permute(2, 0, 1)
    return grads


def stock_logits(model, sequences):
    return torch.cat([model(torch.tensor([s]), use_cache=False).logits[0] for s in sequences])


def stock_logprobs(model, sequences, masks):
    """For each example, the summed log-probability of its targets."""
    sums = []
    for sequence, mask in zip(sequences, masks, strict=True):
        each = stock_logits(model, [sequence])[:-1].log_softmax(1).gather(1, torch.tensor(sequence)[1:, None])
        sums.append((each[:, 0] * torch.tensor(mask[1:])).sum())
    return torch.stack(sums)


def stock_loss(model, sequences, masks):
    return -stock_logprobs(model, sequences, masks).sum() / sum(sum(mask[1:]) for mask in masks)


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def metrics(run, key="loss"):
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if key in row]


def adapter_file(run):
    return safetensors.torch.load((run / "adapter" / "adapter_model.safetensors").read_bytes())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def start(*arguments, ranks=0):
    """Python in a process of its own, or under torchrun. On the simulated GPU, it has one like ours."""
    if simulator.is_active():
        arguments = *simulator.current().command(), *arguments
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", ranks]
    command = [sys.executable, *(launcher if ranks else []), *arguments]
    return subprocess.Popen(
        list(map(str, command)), cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def start_nodes(nodes, *arguments):
    """A torchrun agent for each node, with two ranks each, that meet on the loopback address."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    agent = "-m", "torch.distributed.run", "--nnodes", nodes, "--nproc-per-node", 2, "--local-addr", "127.0.0.1"
    return [start(*agent, "--rdzv-backend", "c10d", "--rdzv-endpoint", address, *arguments) for _ in range(nodes)]


def finish(process, fails=False, timeout=900):
    try:
        output = process.communicate(timeout=timeout)[0]
    finally:
        process.terminate()
    assert bool(process.returncode) == fails, output[-6000:]
    return output
