"""The models that `on_gpu.py` times, each with its inputs."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Example = tuple[nn.Module, tuple[Tensor, ...]]


def convolution(taken: int, given: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(taken, given, size, stride, size // 2, bias=False), nn.BatchNorm2d(given))


class Residual(nn.Module):
    def __init__(self, taken: int, given: int) -> None:
        super().__init__()
        stride = given // taken
        self.main = nn.Sequential(convolution(taken, given, 3, stride), nn.ReLU(), convolution(given, given, 3))
        self.side = convolution(taken, given, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.main(x) + self.side(x))


class Block(nn.Module):
    def __init__(self, width: int, is_causal: bool) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.is_causal = is_causal

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norm(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(query, key, value, is_causal=self.is_causal)
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def resnet18() -> Example:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = [convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)]
    return nn.Sequential(*stem, *map(Residual, widths, widths[1:]), *head), (torch.randn(1, 3, 224, 224),)


def transformer(layers: int, width: int, length: int, is_causal: bool) -> Example:
    blocks = [Block(width, is_causal) for _ in range(layers)]
    return nn.Sequential(nn.Embedding(30000, width), *blocks), (torch.randint(30000, (1, length)),)


class CachedBlock(Block):
    def __init__(self, width: int, capacity: int) -> None:
        super().__init__(width, False)
        self.register_buffer("keys", torch.randn(1, width // 64, capacity, 64))
        self.register_buffer("values", torch.randn(1, width // 64, capacity, 64))

    def step(self, x: Tensor, position: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norm(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        keys, values = self.keys.index_copy_(2, position, key), self.values.index_copy_(2, position, value)
        is_filled = torch.arange(keys.size(2), device=x.device) <= position[:, None]
        x = x + self.out(F.scaled_dot_product_attention(query, keys, values, is_filled).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Decoder(nn.Module):
    """One step with a static cache."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(30000, 768), nn.Linear(768, 30000)
        self.blocks = nn.ModuleList(CachedBlock(768, 2048) for _ in range(12))

    def forward(self, token: Tensor, position: Tensor) -> Tensor:
        x = self.embedding(token)
        for block in self.blocks:
            x = block.step(x, position)
        return self.head(x)


class Sampling(nn.Module):
    """The sorts and the long scatter of a sampler."""

    def forward(self, logits: Tensor, tokens: Tensor) -> Tensor:
        penalized = logits.scatter_add(0, tokens, torch.full_like(tokens, -0.125, dtype=logits.dtype))
        return penalized.sort(descending=True).values.softmax(0).cumsum(0)[:50] + penalized.topk(50).values


MODELS: dict[str, Callable[[], Example]] = {
    "resnet18": resnet18,
    "small-encoder": lambda: transformer(2, 128, 32, False),
    "bert-sized": lambda: transformer(12, 768, 128, False),
    "gpt2-sized": lambda: transformer(12, 768, 64, True),
    "decoder-step": lambda: (Decoder(), (torch.tensor([[7]]), torch.tensor([1000]))),
    "sampling": lambda: (Sampling(), (torch.randn(128_000), torch.randint(128_000, (8192,)))),
}
