"""Methods and generation, on tiny models of transformers against eager PyTorch."""

import copy
import pickle

import depute
import pytest
import tokenizers
import torch
import transformers as hf
from models import Counter, close, exported
from torch.export.pt2_archive._package import package_pt2
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

CACHE = 160
SMALL = dict(hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)
PROMPT = [5, 17, 3, 40, 9]


def language_model(kind="llama", experts=None, **more):
    config = hf.AutoConfig.for_model(kind, vocab_size=50, initializer_range=0.2, eos_token_id=None, **SMALL | more)
    model = hf.AutoModelForCausalLM.from_config(config, **{"experts_implementation": experts} if experts else {})
    cache = {"batch_size": 1, "max_cache_len": CACHE}
    model.generation_config = hf.GenerationConfig(use_cache=True, cache_implementation="static", cache_config=cache)
    return model.eval()


def call(start, count):
    positions = torch.arange(start, start + count)
    return (positions[None] * 7 % 50, None, positions)


def export(model, length=None):
    """Of any length, unless one is given."""
    any_length = torch.export.Dim("length", max=CACHE - 1)
    shapes = None if length else ({1: any_length}, None, {0: any_length})
    with torch.no_grad():
        wrapper = TorchExportableModuleWithStaticCache(copy.deepcopy(model))
        return exported(wrapper, *call(0, length or 4), dynamic_shapes=shapes)


def greedy(model, count):
    tokens = list(PROMPT)
    for _ in range(count):
        tokens.append(model(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax().item())
    return tokens[len(PROMPT) :]


@pytest.fixture(scope="module")
def llama():
    torch.manual_seed(0)
    model = language_model()
    return model, {"prefill": export(model), "decode": export(model, 1)}


def test_calls_that_alternate_between_two_exports_match_eager_pytorch(llama, tmp_path):
    model, exports = llama
    depute.to_backend(exports).save(tmp_path / "both.dpt")
    session = depute.load(tmp_path / "both.dpt").session(2)
    expected = model(call(0, 140)[0], use_cache=False).logits
    for method, start, count in [("prefill", 0, 9), ("decode", 9, 1), ("prefill", 10, 129), ("decode", 139, 1)]:
        close(session.method(method)(*call(start, count)), expected[:, start : start + count])


def test_an_archive_with_several_programs_gives_several_methods(llama, tmp_path):
    model, exports = llama
    package_pt2(str(tmp_path / "both.pt2"), exported_programs=exports)
    program = pickle.loads(pickle.dumps(depute.to_backend(tmp_path / "both.pt2")))
    assert sorted(program.methods) == ["decode", "prefill"]
    assert list(depute.generate(program, PROMPT, max_tokens=12)) == greedy(model, 12)


def test_each_method_may_have_its_own_targets():
    counters = {name: exported(Counter(), torch.ones(3)) for name in "abc"}
    program = depute.to_backend(counters, {"a": "cpu"}, "cpu:method=c")
    assert [len(method.explain().data["delegates"]) for method in program.methods.values()] == [1, 0, 1]
    assert [program.method(name)(torch.ones(3))[0] for name in "abc"] == [2, 4, 6]
    with pytest.raises(depute.UsageError, match="no method `d`; the methods are: a, b, c"):
        depute.to_backend(counters, {"d": "cpu"})


def test_a_prompts_cache_is_reused_by_a_clone_a_file_and_arrays(llama, tmp_path):
    model, exports = llama
    program = depute.to_backend(exports["prefill"])
    first = program.session()
    first(torch.tensor([PROMPT[:3]]), None, torch.arange(3))
    first.save_state(tmp_path / "prompt.safetensors")
    sessions = [first.clone(), program.session(), program.session()]
    sessions[1].restore_state(tmp_path / "prompt.safetensors")
    sessions[2].set_state(first.state())
    first.reset()
    for session in sessions:
        assert list(depute.generate(session, PROMPT[3:], start=3, max_tokens=8)) == greedy(model, 8)


def test_text_streams_until_a_stop_token_or_a_full_cache(llama, tmp_path):
    model, exports = llama
    program = depute.to_backend(exports)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{token}": token for token in range(50)}, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    words = [f"w{token}" for token in greedy(model, 6)]
    prompt = " ".join(f"w{token}" for token in PROMPT)
    pieces = depute.generate(program, prompt, tokenizer=tmp_path / "tokenizer.json", stop_tokens=[words[-1]])
    assert list(pieces) == [f" {word}" for word in words[: words.index(words[-1])]]

    with pytest.raises(depute.CacheFullError, match=f"it holds {CACHE} tokens, and {CACHE + 1} are needed"):
        list(depute.generate(program, PROMPT, temperature=1.0, top_k=5, top_p=0.9, seed=1))
    with pytest.raises(depute.UsageError, match="`top_k` cannot be -1"):
        depute.generate(program, PROMPT, top_k=-1)


@pytest.mark.parametrize("experts", ["grouped_mm", "batched_mm"])
def test_a_mixture_of_experts_generates_as_in_pytorch(experts):
    model = language_model("mixtral", experts, num_local_experts=4, num_experts_per_tok=2, sliding_window=None)
    program = depute.to_backend(export(model), require_full=True)
    assert list(depute.generate(program, PROMPT, max_tokens=8)) == greedy(model, 8)


class Whisper(torch.nn.Module):
    """Whisper with its two caches in buffers. The encoder fills those of the cross-attention."""

    def __init__(self, model, method):
        super().__init__()
        self.model, self.forward = model, getattr(self, method)
        config = model.config
        self.heads = config.decoder_attention_heads
        shape = [config.decoder_layers, 2, 1, self.heads, config.max_target_positions, config.d_model // self.heads]
        self.register_buffer("own", torch.zeros(shape))
        self.register_buffer("cross", torch.zeros([*shape[:4], config.max_source_positions, shape[5]]))

    def split(self, x):
        return x.unflatten(2, (self.heads, -1)).transpose(1, 2)

    def attend(self, attention, x, cache, mask=None):
        heads = torch.nn.functional.scaled_dot_product_attention(self.split(attention.q_proj(x)), *cache, mask)
        return attention.out_proj(heads.transpose(1, 2).flatten(2))

    def encode(self, features):
        encoded = self.model.model.encoder(features).last_hidden_state
        for layer, cache in zip(self.model.model.decoder.layers, self.cross):
            cache[0].copy_(self.split(layer.encoder_attn.k_proj(encoded)))
            cache[1].copy_(self.split(layer.encoder_attn.v_proj(encoded)))
        return encoded

    def decode(self, tokens, positions):
        decoder = self.model.model.decoder
        x = decoder.embed_tokens(tokens) + decoder.embed_positions.weight[positions]
        mask = torch.arange(self.own.shape[4]) <= positions[:, None]
        for number, layer in enumerate(decoder.layers):
            normal = layer.self_attn_layer_norm(x)
            self.own[number, 0].index_copy_(2, positions, self.split(layer.self_attn.k_proj(normal)))
            self.own[number, 1].index_copy_(2, positions, self.split(layer.self_attn.v_proj(normal)))
            x = x + self.attend(layer.self_attn, normal, self.own[number], mask)
            x = x + self.attend(layer.encoder_attn, layer.encoder_attn_layer_norm(x), self.cross[number])
            x = x + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))
        return self.model.proj_out(decoder.layer_norm(x))


def test_whispers_encoder_and_cached_decoder_run_from_one_artifact(tmp_path):
    sizes = dict(d_model=32, encoder_ffn_dim=48, decoder_ffn_dim=48, max_source_positions=20, max_target_positions=24)
    counts = dict(encoder_layers=1, decoder_layers=2, encoder_attention_heads=2, decoder_attention_heads=2)
    config = hf.WhisperConfig(vocab_size=50, pad_token_id=0, num_mel_bins=8, init_std=0.3, **sizes, **counts)
    model = hf.WhisperForConditionalGeneration(config).eval()
    features = torch.randn(1, 8, 40)
    with torch.no_grad():
        encode = exported(Whisper(model, "encode"), features)
        decode = exported(Whisper(model, "decode"), torch.tensor([[1]]), torch.tensor([0]))
    depute.to_backend({"encode": encode, "decode": decode}).save(tmp_path / "whisper.dpt")

    session = depute.load(tmp_path / "whisper.dpt").session()
    for audio in (features, torch.randn(1, 8, 40)):
        session.method("encode")(audio)
        tokens = PROMPT + list(depute.generate(session, PROMPT, max_tokens=6))
        expected = model(audio, decoder_input_ids=torch.tensor([tokens])).logits
        assert tokens[len(PROMPT) :] == expected[0, len(PROMPT) - 1 : -1].argmax(1).tolist()
        close(session.method("decode")(torch.tensor([tokens[-1:]]), torch.tensor([10])), expected[:, -1:])


@pytest.mark.parametrize("bounds", [(0, 7), (-0.3, 0.9), (0, 0)])
def test_histc_puts_values_on_an_edge_where_pytorch_does(bounds):
    values = torch.cat([torch.arange(-1.0, 9), torch.linspace(-0.3, 0.9, 25), torch.randn(50)])
    for bins in (8, 12):
        program = depute.to_backend(exported(lambda x, bins=bins: torch.histc(x, bins, *bounds), values))
        close(program(values), torch.histc(values, bins, *bounds))
