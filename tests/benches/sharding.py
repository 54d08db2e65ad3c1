#!/usr/bin/env python3
"""Times the sharding planner: `sharding.py BINARY ZOO`. It adds a Llama of 70 billion parameters, with no weights."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

MESH_OF_H100S = ["--mesh", "8x8", "--profile", "h100", "--link", "50:10", "--max-weight-share", "0.13"]
# Data parallel between machines, and Megatron's tensor parallel within each.
USUAL_PLAN = [
    "input_ids=S0,R", "*embed_tokens.weight=R,S0", "*lm_head.weight=R,S0", "*norm.weight=R,R",
    *(f"*{name}_proj.weight=R,S0" for name in ("q", "k", "v", "gate", "up")),
    *(f"*{name}_proj.weight=R,S1" for name in ("o", "down")),
]  # fmt: skip


def export_llama_70b(path: Path) -> None:
    config = transformers.LlamaConfig(
        vocab_size=128256, hidden_size=8192, intermediate_size=28672, num_hidden_layers=80,
        num_attention_heads=64, num_key_value_heads=8, use_cache=False,
    )  # fmt: skip
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        tokens = torch.zeros(8, 2048, dtype=torch.long)
    torch.export.save(torch.export.export(model, (tokens,)), path)


def plan(binary: str, title: str, model: Path, options: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        subprocess.run(
            [binary, "shard", model, "-o", folder, "--plan-only", *options], check=True, stdout=subprocess.DEVNULL
        )
        seconds, found = time.perf_counter() - start, json.loads(Path(folder, "plan.json").read_text())
    predicted, bound = found["predicted_ms"], found["lower_bound_ms"]
    print(f"{title}: planned in {seconds:.2f} s; predicted {predicted:.3f} ms, bound {bound:.3f} ms")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    binary, zoo = sys.argv[1], Path(sys.argv[2])
    plan(binary, "llama-80 on 2x2", zoo / "llama-80/model.pt2", ["--mesh", "2x2", "--max-weight-share", "0.3"])
    if not (large := zoo / "llama-70b.pt2").exists():
        export_llama_70b(large)
    output = ["--pin", "0=S0,S2"]
    plan(binary, "70B on 8x8", large, MESH_OF_H100S + output)
    plan(binary, "the usual plan", large, MESH_OF_H100S + output + [f"--pin={pin}" for pin in USUAL_PLAN])
