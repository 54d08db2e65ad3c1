"""Sentence embeddings with MiniLM, through `to_backend` and through `torch.compile`."""

import depute
import torch
from torch.export import Dim
from transformers import AutoModel, AutoTokenizer

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "The ferry leaves the harbour at dawn.",
    "A boat sets sail early in the morning.",
    "Compilers turn source code into machine instructions.",
    "She planted tomatoes.",
    "It rained for three days, and the river rose over the towpath.",
]

tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModel.from_pretrained(NAME).eval()
example = dict(tokenizer(SENTENCES[:2], padding=True, return_tensors="pt"))
sizes = {name: {0: Dim.DYNAMIC, 1: Dim.DYNAMIC} for name in example}

lowered = depute.to_backend(torch.export.export(model, (), example, dynamic_shapes=sizes), "cpu", require_full=True)
compiled = torch.compile(model, backend="depute")

with torch.no_grad():
    for count in (1, 2, 5):
        tokens = tokenizer(SENTENCES[:count], padding=True, return_tensors="pt")
        mask = tokens["attention_mask"].unsqueeze(-1)
        eager, *ours = (
            (run(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1) for run in (model, lowered, compiled)
        )
        errors = [float((own - eager).abs().max()) for own in ours]
        print(f"batch {count}: to_backend is within {errors[0]:.1e} of eager, torch.compile within {errors[1]:.1e}")
        assert max(errors) < 1e-4
