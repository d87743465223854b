"""Builds the language model of fairscale's benchmark, and its batches."""

import math
from array import array
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from shardwise.spec.commands.bench import LmBenchmark

INIT_RANGE = 0.1
WAVELENGTH_BASE = 10_000.0  # Vaswani and others (2017), section 3.5


class ScaledEmbedding(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) * math.sqrt(self.embedding_dim)


class SinusoidalPositions(nn.Module):
    """This layer adds sinusoidal position encodings: sines on even features and cosines on odd ones."""

    table: Tensor

    def __init__(self, length: int, width: int) -> None:
        super().__init__()
        features = torch.arange(width)
        angles = torch.arange(length)[:, None] * WAVELENGTH_BASE ** (-2 * (features // 2) / width)
        self.register_buffer("table", torch.where(features % 2 == 0, angles.sin(), angles.cos()), persistent=False)

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden + self.table[: hidden.shape[1]].to(hidden.dtype)


class CausalLayer(nn.Module):
    """A causal layer is `nn.TransformerEncoderLayer` (post-norm, ReLU) with a causal mask and no dropout.

    It avoids the copies that the stock layer makes.
    """

    def __init__(self, width: int, heads: int, ffn: int) -> None:
        super().__init__()
        self.stock = nn.TransformerEncoderLayer(width, heads, ffn, dropout=0.0, batch_first=True)

    def forward(self, hidden: Tensor) -> Tensor:
        layer, attention = self.stock, self.stock.self_attn
        packed = nn.functional.linear(hidden, attention.in_proj_weight, attention.in_proj_bias)
        query, key, value = (
            part.transpose(1, 2) for part in packed.unflatten(2, (3, attention.num_heads, -1)).unbind(2)
        )
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = layer.norm1(hidden + attention.out_proj(mixed.transpose(1, 2).flatten(2)))
        output: Tensor = layer.norm2(hidden + layer.linear2(layer.linear1(hidden).relu()))
        return output


def build_model(benchmark: LmBenchmark, vocabulary: int) -> nn.Sequential:
    """Build the model, which takes token ids of shape (batch, length). One seed gives all ranks the same weights."""
    torch.manual_seed(benchmark.seed)
    embedding, decoder = ScaledEmbedding(vocabulary, benchmark.width), nn.Linear(benchmark.width, vocabulary)
    nn.init.uniform_(embedding.weight, -INIT_RANGE, INIT_RANGE)
    nn.init.uniform_(decoder.weight, -INIT_RANGE, INIT_RANGE)
    nn.init.zeros_(decoder.bias)
    layers = [CausalLayer(benchmark.width, benchmark.heads, benchmark.ffn) for _ in range(benchmark.layers)]
    return nn.Sequential(embedding, SinusoidalPositions(benchmark.seq, benchmark.width), *layers, decoder)


def windows(words: "array[int]", batch: int, length: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Cut the text into `batch` strands, and yield windows along them: inputs, and the words that follow them."""
    strands = torch.frombuffer(words, dtype=torch.int32)[: len(words) // batch * batch].view(batch, -1)
    for start in range(0, strands.shape[1] - 1, length):
        window = strands[:, start : start + length + 1]
        yield window[:, :-1].long().contiguous(), window[:, 1:].long().contiguous()
