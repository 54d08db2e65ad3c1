#!/usr/bin/env python3
"""SmolLM2-135M for text generation, in four precisions. Needs requirements.txt and the depute package.

    generation.py export DIR                 transformers' static-cache wrapper, as DIR/smollm2-KIND/model.pt2
    generation.py check DIR --text FILE      greedy tokens against transformers', and perplexity against PyTorch's

tests/benches/tokens.py times them.
"""

import argparse
import json
import math
from pathlib import Path
from typing import Any

import depute
import torch
import transformers as hf
from casefile import save
from quantizers import INT8_DYNAMIC_ROWS, INT8_ROWS, Model, int4_dynamic, torchao
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
KINDS = ["f32", "bf16", "int8", "8da4w"]
CACHE, GREEDY_TOKENS, SCORED_TOKENS = 2048, 64, 1000
MOST_PERPLEXITY_CHANGE = 0.03


def export(path: Path, kind: str) -> None:
    model = hf.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16 if kind == "bf16" else torch.float32)
    cache = {"batch_size": 1, "max_cache_len": CACHE}
    model.generation_config = hf.GenerationConfig(use_cache=True, cache_implementation="static", cache_config=cache)
    # Only the last position's logits are needed.
    model.lm_head.register_forward_pre_hook(lambda _head, inputs: (inputs[0][:, -1:],))
    wrapper = TorchExportableModuleWithStaticCache(model.eval())
    if linear := {"int8": INT8_DYNAMIC_ROWS, "8da4w": int4_dynamic()}.get(kind):
        torchao(Model(wrapper, [], {}), linear, INT8_ROWS)
    length = torch.export.Dim("length", max=CACHE - 1)
    example = (torch.arange(4)[None], None, torch.arange(4))
    path.parent.mkdir(parents=True, exist_ok=True)
    save(torch.export.export(wrapper, example, dynamic_shapes=({1: length}, None, {0: length})), path)


def pytorch_logits(path: Path, tokens: torch.Tensor) -> torch.Tensor:
    """The export's logits at every position. Its layers run once, and what follows its last slice once for each."""
    module = torch.export.load(path).module()
    nodes = list(module.graph.nodes)
    last_position = [node for node in nodes if node.target == torch.ops.aten.slice.Tensor][-1]
    head = {last_position}
    for node in nodes:
        if head.intersection(node.all_input_nodes):
            head.add(node)
    interpreter = torch.fx.Interpreter(module, garbage_collect_values=False)
    interpreter.run(tokens[None], None, torch.arange(len(tokens)))
    hidden = interpreter.env[last_position.args[0]]
    rows = []
    for position in range(len(tokens)):
        interpreter.env[last_position] = hidden[:, position : position + 1].contiguous()
        for node in nodes[nodes.index(last_position) + 1 :]:
            if node in head:
                interpreter.env[node] = interpreter.run_node(node)
        rows.append(interpreter.env[nodes[-1]][0].flatten().float())
    return torch.stack(rows)


def perplexity(logits: torch.Tensor, following: torch.Tensor) -> float:
    return math.exp(torch.nn.functional.cross_entropy(logits, following).item())


def check(path: Path, kind: str, text: str) -> bool:
    tokens = hf.AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids[0, : SCORED_TOKENS + 1]
    session = depute.to_backend(path).session()
    steps = [session(token.view(1, 1), None, torch.tensor([position])) for position, token in enumerate(tokens[:-1])]
    ours = perplexity(torch.cat(steps).squeeze(1).float(), tokens[1:])
    theirs = perplexity(pytorch_logits(path, tokens[:-1]), tokens[1:])
    row: dict[str, Any] = {"kind": kind, "tokens": len(steps), "perplexity": ours, "in_pytorch": theirs}
    if kind == "f32":
        prompt = tokens[None, :100]
        model = hf.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
        expected = model.generate(prompt, do_sample=False, max_new_tokens=GREEDY_TOKENS, eos_token_id=None)
        made = list(depute.generate(session, prompt, max_tokens=GREEDY_TOKENS))
        row["greedy_tokens_are_equal"] = made == expected[0, prompt.shape[1] :].tolist()
    print(json.dumps(row), flush=True)
    return abs(ours / theirs - 1) <= MOST_PERPLEXITY_CHANGE and row.get("greedy_tokens_are_equal", True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=["export", "check"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--text", type=Path, help="English, of at least 1,000 tokens")
    options = parser.parse_args()
    paths = {kind: options.folder / f"smollm2-{kind}" / "model.pt2" for kind in options.kinds}
    if options.job == "export":
        for kind, path in paths.items():
            export(path, kind)
        return
    if not options.text:
        parser.error("check needs --text")
    text = " ".join(options.text.read_text().split())
    with torch.no_grad():
        verdicts = [check(path, kind, text) for kind, path in paths.items()]
    raise SystemExit(not all(verdicts))


if __name__ == "__main__":
    main()
