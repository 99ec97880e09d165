"""Reading and writing a Llama in Hugging Face's layout."""

import dataclasses
import hashlib
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import four_bits
import jax
import numpy as np
from flax import nnx
from llama import Config, Llama, RopeScaling
from model_files import CONFIG, TOKENIZER, WEIGHTS, ModelError, damaged, find_folder
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

DEFAULT = "HuggingFaceTB/SmolLM2-135M-Instruct"
INDEX = f"{WEIGHTS}.index.json"  # It lists the shards of a model that has several.
# Nothing here reads these, but other libraries expect them beside a saved model.
PASSED_ON = "tokenizer_config.json", "generation_config.json", "chat_template.jinja"
# What `llama.py` implements, of the settings that would change its results.
SUPPORTED = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "quantization_config": None,
}


def find(name: str) -> Path:
    """The folder of a whole model. One that cannot be used is refused before its weights come."""
    read_config(find_folder(name, [CONFIG]))
    return find_folder(name, [CONFIG, TOKENIZER], ["model*.safetensors", INDEX, *PASSED_ON])


def read_config(folder: Path) -> Config:
    file = folder / CONFIG
    try:
        stored = {k: v for k, v in json.loads(file.read_bytes()).items() if v is not None}
        # Version 5 of transformers renamed `rope_scaling` and `torch_dtype`.
        rope = stored.get("rope_parameters") or stored.get("rope_scaling") or {}
        stored.setdefault("dtype", stored.get("torch_dtype", "float32"))
        for name, supported in SUPPORTED.items():
            _check_setting(file, name, stored.get(name, supported), [supported])
        rope_type = rope.get("rope_type", rope.get("type", "default"))
        _check_setting(file, "rope_type", rope_type, ["default", "llama3"])
        _check_setting(file, "dtype", stored["dtype"], ["bfloat16", "float16", "float32"])

        stored["rope_scaling"] = _from_fields(RopeScaling, rope) if rope_type == "llama3" else None
        if "rope_theta" in rope:
            stored["rope_theta"] = rope["rope_theta"]
        if isinstance(stored["eos_token_id"], list):  # The first of them ends a text.
            stored["eos_token_id"] = stored["eos_token_id"][0]
        stored.setdefault("bos_token_id", stored["eos_token_id"])
        stored.setdefault("num_key_value_heads", stored["num_attention_heads"])
        stored.setdefault("head_dim", stored["hidden_size"] // stored["num_attention_heads"])
        return _from_fields(Config, stored)
    except KeyError as error:
        raise ModelError(f"{file} has no {error}. Download it again.") from error
    except (ValueError, TypeError, AttributeError) as error:
        raise damaged(file, error) from error


def _check_setting(file: Path, name: str, value: Any, supported: list[Any]) -> None:
    if value not in supported:
        raise ModelError(
            f"{file} has {name} = {value!r}, and this example supports only "
            f"{' or '.join(map(repr, supported))}. Give a model such as {DEFAULT}."
        )


def _from_fields(kind: Any, stored: dict[str, Any]) -> Any:
    return kind(**{x.name: stored[x.name] for x in dataclasses.fields(kind) if x.name in stored})


def _tensors(path: tuple[Any, ...], array: np.ndarray) -> dict[str, np.ndarray]:
    """Views of a weight by their names in the file, which has a tensor for each layer."""
    if path[0] == "layers":
        name = ".".join(path[1:])
        return {f"model.layers.{at}.{name}": layer for at, layer in enumerate(array)}
    return {".".join(path if path[0] == "lm_head" else ("model", *path)): array}


def _files_by_tensor(folder: Path) -> dict[str, Path]:
    files = [folder / WEIGHTS]
    if not files[0].is_file() and (folder / INDEX).is_file():
        try:
            shards = json.loads((folder / INDEX).read_bytes())["weight_map"].values()
            files = [folder / shard for shard in sorted(set(shards))]
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise damaged(folder / INDEX, error) from error
    found: dict[str, Path] = {}
    for file in files:
        if not file.is_file():
            raise ModelError(
                f"{folder} has no {file.name}. A model needs {WEIGHTS}, or {INDEX} and every "
                "shard that it lists."
            )
        try:
            with safe_open(file, "numpy") as stored:
                found |= dict.fromkeys(stored.keys(), file)
        except SafetensorError as error:
            raise damaged(file, error) from error
    return found


def read_weights(folder: Path, config: Config, packed: bool = False) -> nnx.State:
    """The weights for `nnx.update`, as NumPy arrays of `config.dtype`, or `packed` as `Llama` has
    them. No accelerator is touched. They lie in temporary files, so that a model may be larger than
    the host's memory."""
    files, weights = _files_by_tensor(folder), []
    advice = f"Take the weights and {CONFIG} from the same model."
    if any(name.startswith(f"model.layers.{config.num_hidden_layers}.") for name in files):
        raise ModelError(f"{folder} has more than {config.num_hidden_layers} layers. {advice}")
    for path, like in nnx.to_flat_state(jax.eval_shape(lambda: nnx.state(Llama(config)))):
        with tempfile.TemporaryFile() as file:
            array = np.asarray(np.memmap(file, like.dtype, "w+", shape=like.shape))
        for name, part in _tensors(path, array).items():
            tensor = None
            if name in files:
                with safe_open(files[name], "numpy") as stored:
                    tensor = stored.get_tensor(name)
            if tensor is None or tensor.shape != part.shape:
                raise ModelError(f"{folder} has no {name} of shape {part.shape}. {advice}")
            part[...] = tensor
        if packed and array.ndim == 3:
            with jax.default_device(jax.devices("cpu")[0]):
                codes, scales = zip(*map(four_bits.pack, array), strict=True)
            weights += [(path, np.stack(codes)), ((*path[:-1], "scales"), np.stack(scales))]
        else:
            weights.append((path, array))
    return nnx.from_flat_state(weights)


def digest(folder: Path) -> str:
    """It tells one model's weights from another's, wherever they lie."""
    total = hashlib.sha256()
    for file in sorted(set(_files_by_tensor(folder).values())):
        with file.open("rb") as weights:
            total.update(hashlib.file_digest(weights, "sha256").digest())
    return total.hexdigest()[:12]


def save(model: Llama, source: Path, folder: Path, dtype: str) -> None:
    """Write a folder like `source`, with LoRA merged into the weights that it was trained on."""
    tensors: dict[str, np.ndarray] = {}
    arrays = {path: x.get_value() for path, x in nnx.to_flat_state(nnx.state(model))}
    for path in (path for path in arrays if path[-1] == "weight"):
        weight = np.asarray(arrays[path])
        if (scales := arrays.get((*path[:-1], "scales"))) is not None:
            weight = np.stack(list(map(four_bits.unpack, arrays[path], scales)))
        if (lora_a := arrays.get((*path[:-1], "lora_a"))) is not None:
            weight = weight + np.asarray(arrays[*path[:-1], "lora_b"]) @ np.asarray(lora_a)
        tensors |= _tensors(path, np.ascontiguousarray(weight, dtype))
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})
    config = json.loads((source / CONFIG).read_bytes()) | {"dtype": dtype, "torch_dtype": dtype}
    (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
    for file in (TOKENIZER, *PASSED_ON):
        if (source / file).is_file():
            shutil.copyfile(source / file, folder / file)
