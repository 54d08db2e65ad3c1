#!/usr/bin/env python3
"""More architectures, with random weights: `architectures.py OUT_DIR [NAME ...]`. Needs requirements.txt.

They widen the set of ops and graph shapes beyond the zoo's. Of them, only efficientnet and regnet guided the tuning
of CPU kernels.
"""

import sys

import timm
import torch
import torchvision
import transformers as hf
from zoo import Call, Case, decoder, export_all, padded, tokens


def settled(model: torch.nn.Module, size: int) -> torch.nn.Module:
    """Settles batch-norm statistics, so that random weights keep activations in range."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
            layer.reset_running_stats()
    with torch.no_grad():
        model.train()(torch.randn(4, 3, size, size))
    return model.eval()


def vision(model: torch.nn.Module, size: int = 224) -> Case:
    return settled(model, size), [(torch.randn(1, 3, size, size),)], {}


def text_encoder(config: hf.PretrainedConfig) -> Case:
    model = Call(hf.AutoModel.from_config(config), ["input_ids", "attention_mask"], "last_hidden_state")
    return model, [padded(2, 48)], {}


def text_decoder(config: hf.PretrainedConfig) -> Case:
    return decoder(hf.AutoModelForCausalLM.from_config(config)), [(tokens(1, 24),)], {}


def translator(config: hf.PretrainedConfig) -> Case:
    names = ["input_ids", "attention_mask", "decoder_input_ids"]
    model = Call(hf.AutoModelForSeq2SeqLM.from_config(config), names, "logits", use_cache=False)
    return model, [(*padded(2, 32), tokens(2, 9))], {}


def audio(config: hf.PretrainedConfig) -> Case:
    model = Call(hf.AutoModel.from_config(config), ["input_values"], "last_hidden_state")
    return model, [(torch.randn(1, 16000),)], {}


SMALL = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = SMALL | {"vocab_size": 20000, "num_key_value_heads": 2, "pad_token_id": 0}

MODELS = {
    "convnext": lambda: vision(timm.create_model("convnext_atto")),
    "efficientnet": lambda: vision(timm.create_model("tf_efficientnet_b0")),
    "swin": lambda: vision(timm.create_model("swin_tiny_patch4_window7_224")),
    "regnet": lambda: vision(timm.create_model("regnety_004")),
    "densenet": lambda: vision(torchvision.models.densenet121()),
    "shufflenet": lambda: vision(torchvision.models.shufflenet_v2_x0_5()),
    "lraspp": lambda: vision(torchvision.models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None), 160),
    "deberta": lambda: text_encoder(hf.DebertaV2Config(**SMALL, vocab_size=20000, relative_attention=True)),
    "mpnet": lambda: text_encoder(hf.MPNetConfig(**SMALL)),
    "gemma": lambda: text_decoder(hf.Gemma2Config(**DECODER, head_dim=32, sliding_window=8)),
    "bloom": lambda: text_decoder(hf.BloomConfig(vocab_size=20000, hidden_size=128, n_layer=2, n_head=4)),
    "t5": lambda: translator(hf.T5Config(d_model=128, d_ff=256, num_layers=2, num_heads=4)),
    "bart": lambda: translator(hf.BartConfig(d_model=128, encoder_layers=2, decoder_layers=2)),
    "wav2vec2": lambda: audio(hf.Wav2Vec2Config(**SMALL)),
    "wavlm": lambda: audio(hf.WavLMConfig(**SMALL)),
}

if __name__ == "__main__":
    export_all(MODELS, sys.argv)
