"""Greedy text from SmolLM2, a token for each call. The key-value cache is the program's state."""

import depute
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

NAME, LENGTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 48

tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
prompt = tokenizer("The three largest rivers in Europe are", return_tensors="pt")
expected = model.generate(**prompt, do_sample=False, max_length=LENGTH)[0].tolist()

cache = {"batch_size": 1, "max_cache_len": LENGTH}
model.generation_config = GenerationConfig(use_cache=True, cache_implementation="static", cache_config=cache)
example = {"input_ids": torch.tensor([[0]]), "cache_position": torch.tensor([0])}
step = depute.to_backend(
    torch.export.export(TorchExportableModuleWithStaticCache(model), (), example, strict=True), "cpu"
)

tokens = prompt["input_ids"][0].tolist()
for position in range(LENGTH - 1):
    logits = step(input_ids=torch.tensor([[tokens[position]]]), cache_position=torch.tensor([position]))
    if position + 1 == len(tokens):
        tokens.append(int(logits.argmax()))
        if tokens[-1] == tokenizer.eos_token_id:
            break

print(tokenizer.decode(tokens))
assert tokens == expected, "transformers gives another text"
