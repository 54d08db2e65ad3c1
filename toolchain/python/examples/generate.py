"""Greedy text from SmolLM2, streamed as it is made. The key-value cache is the program's state."""

import depute
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

NAME, CACHE, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 256, 40
PROMPT = "The three largest rivers in Europe are"

tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
expected = model.generate(**tokenizer(PROMPT, return_tensors="pt"), do_sample=False, max_new_tokens=TOKENS)[0]

cache = {"batch_size": 1, "max_cache_len": CACHE}
model.generation_config = GenerationConfig(use_cache=True, cache_implementation="static", cache_config=cache)
example = {"input_ids": torch.tensor([[0, 0, 0]]), "cache_position": torch.arange(3)}
length = torch.export.Dim("length", max=CACHE - 1)
shapes = {"input_ids": {1: length}, "cache_position": {0: length}}
exported = torch.export.export(TorchExportableModuleWithStaticCache(model), (), example, dynamic_shapes=shapes)
program = depute.to_backend(exported, "cpu")

text = PROMPT
print(PROMPT, end="")
for piece in depute.generate(program, PROMPT, tokenizer=tokenizer, max_tokens=TOKENS, stop_tokens=tokenizer.eos_token):
    print(piece, end="", flush=True)
    text += piece
print()
assert text == tokenizer.decode(expected, skip_special_tokens=True), "transformers gives another text"
