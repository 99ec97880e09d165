"""GPT-2 in flax, with Hugging Face's weights. The model knows nothing of memory."""

import json
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from model_files import CONFIG, TOKENIZER, WEIGHTS, ModelError, damaged, find_folder, read_tokenizer
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

DEFAULT = "distilbert/distilgpt2"


class Attention(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        parts = jnp.split(nn.Dense(3 * x.shape[-1], name="c_attn")(x), 3, axis=-1)
        query, key, value = (part.reshape(*x.shape[:2], self.heads, -1) for part in parts)
        mixed = nn.dot_product_attention(query, key, value, mask=mask)
        return nn.Dense(x.shape[-1], name="c_proj")(mixed.reshape(x.shape))


class MLP(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = nn.gelu(nn.Dense(4 * x.shape[-1], name="c_fc")(x))
        return nn.Dense(x.shape[-1], name="c_proj")(hidden)


class Block(nn.Module):
    heads: int
    epsilon: float

    @nn.compact
    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        x = x + Attention(self.heads, name="attn")(nn.LayerNorm(self.epsilon, name="ln_1")(x), mask)
        return x + MLP(name="mlp")(nn.LayerNorm(self.epsilon, name="ln_2")(x))


class GPT2(nn.Module):
    """The fields and the layers have the names that Hugging Face's files give them."""

    vocab_size: int
    n_positions: int
    n_embd: int
    n_head: int
    n_layer: int
    layer_norm_epsilon: float = 1e-5

    @nn.compact
    def __call__(self, tokens: jax.Array, real: jax.Array) -> jax.Array:
        """The logits of each next token. `real` is false at padding, which nothing attends to."""
        mask = nn.make_causal_mask(tokens, dtype=bool) & real[:, None, None, :]
        embed = nn.Embed(self.vocab_size, self.n_embd, name="wte")
        positions = nn.Embed(self.n_positions, self.n_embd, name="wpe")
        x = embed(tokens) + positions(jnp.arange(tokens.shape[1]))[None]
        for at in range(self.n_layer):
            x = Block(self.n_head, self.layer_norm_epsilon, name=f"h.{at}")(x, mask)
        return embed.attend(nn.LayerNorm(self.layer_norm_epsilon, name="ln_f")(x))


class Pretrained(NamedTuple):
    """All of a model but its weights, which are read only by the process that trains them."""

    folder: Path
    model: GPT2
    tokenizer: Any
    end_of_text: int


def find(name: str) -> Pretrained:
    """The model in the folder `name`, or else the one of that name on the Hugging Face Hub."""
    folder = find_folder(name, [CONFIG, WEIGHTS, TOKENIZER])
    try:
        config = json.loads((folder / CONFIG).read_bytes())
        if (kind := config["model_type"]) == "gpt2":
            model = GPT2(**{key: config[key] for key in GPT2.__annotations__ if key in config})
            return Pretrained(folder, model, read_tokenizer(folder), config["eos_token_id"])
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(folder / CONFIG, error) from error
    raise ModelError(f"{name!r} is a {kind} model. Give a GPT-2, such as {DEFAULT}.")


def _name_in_file(path: tuple[str, ...]) -> str:
    return ".".join([*path[:-1], "bias" if path[-1] == "bias" else "weight"])


def read_weights(pretrained: Pretrained) -> Any:
    """The parameters, in float32 on the host. GPT-2 stores its kernels as flax does."""
    tokens, file = np.zeros((1, 1), np.int32), pretrained.folder / WEIGHTS
    shapes = jax.eval_shape(pretrained.model.init, jax.random.key(0), tokens, tokens == 0)
    try:
        with safe_open(file, "numpy") as stored:
            names = {name.removeprefix("transformer."): name for name in stored.keys()}  # noqa: SIM118

            def read(path: Any, like: jax.ShapeDtypeStruct) -> np.ndarray:
                name = _name_in_file(path)
                if name not in names or stored.get_slice(names[name]).get_shape() != [*like.shape]:
                    raise ModelError(
                        f"{file} has no {name} of shape {like.shape}, which {CONFIG} calls for. "
                        "Take both files from the same model."
                    )
                return stored.get_tensor(names[name]).astype(np.float32, copy=False)

            return traverse_util.path_aware_map(read, shapes["params"])
    except SafetensorError as error:
        raise damaged(file, error) from error


def save(pretrained: Pretrained, params: Any, folder: Path) -> None:
    """Write a folder that `find` reads, in Hugging Face's layout."""
    folder.mkdir(parents=True, exist_ok=True)
    for file in (CONFIG, TOKENIZER):
        shutil.copyfile(pretrained.folder / file, folder / file)
    leaves = traverse_util.flatten_dict(jax.device_get(params))
    named = {f"transformer.{_name_in_file(path)}": leaf for path, leaf in leaves.items()}
    save_file(named, folder / WEIGHTS, metadata={"format": "pt"})


def continuation(
    pretrained: Pretrained, params: Any, prompt: str, count: int = 32, temperature: float = 0.8
) -> str:
    """`count` tokens to follow `prompt`. At temperature 0 each is the likeliest."""
    model, tokenizer = pretrained.model, pretrained.tokenizer
    count = min(count, model.n_positions - 1)
    start = (tokenizer.encode(prompt).ids or [pretrained.end_of_text])[count - model.n_positions :]

    @jax.jit
    def extend(params: Any, tokens: jax.Array) -> jax.Array:
        def one_more(at: jax.Array, tokens: jax.Array) -> jax.Array:
            logits: Any = model.apply({"params": params}, tokens, jnp.ones_like(tokens, bool))
            noise = jax.random.gumbel(jax.random.key(at), logits.shape[-1:])
            return tokens.at[0, at].set((logits[0, at - 1] + temperature * noise).argmax())

        return jax.lax.fori_loop(len(start), tokens.shape[1], one_more, tokens)

    tokens = extend(params, np.array([start + [0] * count], np.int32))
    return tokenizer.decode(tokens[0, len(start) :].tolist())
