"""The Llama architecture in Flax NNX, with optional LoRA. The model knows nothing of memory.

Fields and layers have the names that Hugging Face's files give them.
"""

import dataclasses
from typing import Any

import four_bits
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx


@dataclasses.dataclass(frozen=True)
class RopeScaling:
    """How Llama 3.1 stretches its positions to a longer context than it was first trained on."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclasses.dataclass(frozen=True)
class Config:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    bos_token_id: int
    eos_token_id: int
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10_000.0
    rope_scaling: RopeScaling | None = None
    tie_word_embeddings: bool = False
    dtype: str = "float32"  # Of the weights, apart from LoRA's.


LLAMA_3_1_8B = Config(
    vocab_size=128_256,
    hidden_size=4096,
    intermediate_size=14_336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=128,
    max_position_embeddings=131_072,
    bos_token_id=128_000,
    eos_token_id=128_001,
    rms_norm_eps=1e-5,
    rope_theta=500_000.0,
    rope_scaling=RopeScaling(
        factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=8192
    ),
    dtype="bfloat16",
)


def rope_frequencies(config: Config) -> np.ndarray:
    """The angle by which each pair of a head's features turns from one position to the next."""
    frequencies = config.rope_theta ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
    if (scaling := config.rope_scaling) is None:
        return frequencies
    # Pairs that turn often within the original context stay as they are, those that turn rarely
    # are slowed by `factor`, and those between are blended.
    turns = scaling.original_max_position_embeddings * frequencies / (2 * np.pi)
    kept = np.interp(turns, [scaling.low_freq_factor, scaling.high_freq_factor], [0, 1])
    return kept * frequencies + (1 - kept) * frequencies / scaling.factor


def rotate(x: jax.Array, angles: jax.Array) -> jax.Array:
    """A feature of a head's first half is paired with the same one of its second half."""
    first, second = jnp.split(x, 2, axis=-1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    turned = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    return turned.astype(x.dtype)


class Linear(nnx.Module):
    """`x @ weight.T`. With a `rank`, LoRA adds `lora_b @ lora_a` to the weight."""

    def __init__(self, inputs: int, outputs: int, dtype: str, rank: int, rngs: nnx.Rngs) -> None:
        self.weight = nnx.Param(rngs.normal((outputs, inputs), dtype) * inputs**-0.5)
        self.rank = rank
        if rank:
            self.lora_a = nnx.LoRAParam(rngs.normal((rank, inputs)) * inputs**-0.5)
            self.lora_b = nnx.LoRAParam(jnp.zeros((outputs, rank)))

    def __call__(self, x: jax.Array) -> jax.Array:
        def project(x: jax.Array, weight: jax.Array) -> jax.Array:
            return jnp.einsum("...i,oi->...o", x, weight.astype(x.dtype))

        y = project(x, self.matrix())
        return y + project(project(x, self.lora_a[...]), self.lora_b[...]) if self.rank else y

    def matrix(self) -> jax.Array:
        if hasattr(self, "scales"):
            return four_bits.unpack(self.weight[...], self.scales[...])
        return self.weight[...]

    def pack(self) -> None:
        """Keep a stack of layers' weights in 4 bits from now on."""
        self.weight, self.scales = map(nnx.Param, jax.vmap(four_bits.pack)(self.weight[...]))


class RMSNorm(nnx.Module):
    def __init__(self, config: Config) -> None:
        self.weight = nnx.Param(jnp.ones(config.hidden_size, config.dtype))
        self.epsilon = config.rms_norm_eps

    def __call__(self, x: jax.Array) -> jax.Array:
        exact = x.astype(jnp.float32)
        normed = exact * jax.lax.rsqrt(jnp.mean(exact**2, axis=-1, keepdims=True) + self.epsilon)
        return (normed * self.weight[...]).astype(x.dtype)


class Attention(nnx.Module):
    def __init__(self, config: Config, rank: int, rngs: nnx.Rngs) -> None:
        width, dtype, self.head_dim = config.hidden_size, config.dtype, config.head_dim
        queries = config.num_attention_heads * config.head_dim
        keys = config.num_key_value_heads * config.head_dim
        self.q_proj = Linear(width, queries, dtype, rank, rngs)
        self.k_proj = Linear(width, keys, dtype, rank, rngs)
        self.v_proj = Linear(width, keys, dtype, rank, rngs)
        self.o_proj = Linear(queries, width, dtype, rank, rngs)

    def __call__(self, x: jax.Array, angles: jax.Array, segments: jax.Array) -> jax.Array:
        by_head = (*x.shape[:2], -1, self.head_dim)
        query = rotate(self.q_proj(x).reshape(by_head), angles)
        key = rotate(self.k_proj(x).reshape(by_head), angles)
        value = self.v_proj(x).reshape(by_head)
        same_segment = segments[:, None, :, None] == segments[:, None, None, :]
        mixed = jax.nn.dot_product_attention(query, key, value, mask=same_segment, is_causal=True)
        return self.o_proj(mixed.reshape(*x.shape[:2], -1))


class MLP(nnx.Module):
    def __init__(self, config: Config, rank: int, rngs: nnx.Rngs) -> None:
        width, inner, dtype = config.hidden_size, config.intermediate_size, config.dtype
        self.gate_proj = Linear(width, inner, dtype, rank, rngs)
        self.up_proj = Linear(width, inner, dtype, rank, rngs)
        self.down_proj = Linear(inner, width, dtype, rank, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down_proj(jax.nn.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nnx.Module):
    def __init__(self, config: Config, rank: int, rngs: nnx.Rngs) -> None:
        self.input_layernorm = RMSNorm(config)
        self.self_attn = Attention(config, rank, rngs)
        self.post_attention_layernorm = RMSNorm(config)
        self.mlp = MLP(config, rank, rngs)

    def __call__(self, x: jax.Array, angles: jax.Array, segments: jax.Array) -> jax.Array:
        x = x + self.self_attn(self.input_layernorm(x), angles, segments)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nnx.Module):
    """A model that computes in `dtype`. With a `rank`, every matrix of its blocks has LoRA, and
    if `packed`, those matrices have 4 bits."""

    def __init__(
        self, config: Config, *, rank: int = 0, dtype: str = "float32", packed: bool = False
    ) -> None:
        self.config, self.dtype, rngs = config, dtype, nnx.Rngs(0)
        table = config.hidden_size, config.vocab_size, config.dtype
        self.embed_tokens = Linear(*table, rank=0, rngs=rngs)
        # One block whose arrays have a leading axis of layers, so that it is compiled once.
        keys = jax.random.split(rngs(), config.num_hidden_layers)
        self.layers = jax.vmap(lambda key: Block(config, rank, nnx.Rngs(key)))(keys)
        for _, module in list(nnx.iter_modules(self.layers)) if packed else ():
            if isinstance(module, Linear):
                module.pack()
        self.norm = RMSNorm(config)
        if not config.tie_word_embeddings:
            self.lm_head = Linear(*table, rank=0, rngs=rngs)

    def __call__(self, tokens: Any, positions: Any, segments: Any) -> jax.Array:
        """The logits of each next token. A token attends to the earlier ones of its own segment."""
        angles = positions[:, :, None, None] * rope_frequencies(self.config).astype(np.float32)
        x = jnp.take(self.embed_tokens.weight[...], tokens, axis=0).astype(self.dtype)
        x, _ = jax.lax.scan(lambda x, block: (block(x, angles, segments), None), x, self.layers)
        head = self.embed_tokens if self.config.tie_word_embeddings else self.lm_head
        return head(self.norm(x)).astype(jnp.float32)
