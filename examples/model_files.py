"""Finding a pretrained model's files, in a folder or on the Hugging Face Hub."""

import importlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

CONFIG, WEIGHTS, TOKENIZER = "config.json", "model.safetensors", "tokenizer.json"


class ModelError(Exception):
    """A pretrained model cannot be loaded."""


def _from_the_extra(module: str) -> Any:
    """Imported late, since planning from shapes needs neither the Hub nor a tokenizer."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ModelError(f'{error}. In the checkout, run: pip install ".[finetune]"') from error


def find_folder(name: str, needed: Sequence[str], optional: Sequence[str] = ()) -> Path:
    """The folder `name`, or else a download of those files from the Hub's model of that name."""
    folder, files = Path(name).expanduser(), ", ".join(needed)
    if not folder.is_dir():
        hub = _from_the_extra("huggingface_hub")
        try:
            folder = Path(hub.snapshot_download(name, allow_patterns=[*needed, *optional]))
        except Exception as error:  # The client passes on its HTTP library's errors, too.
            raise ModelError(
                f"{name!r} is not a folder, and could not be downloaded: {error}\n"
                f"Give a model's name on the Hugging Face Hub, or a folder with {files}."
            ) from error
    if missing := [file for file in needed if not (folder / file).is_file()]:
        raise ModelError(f"{name!r} has no {missing[0]}. A model needs {files}.")
    return folder


def damaged(file: Path, error: Exception) -> ModelError:
    return ModelError(f"{file} is damaged ({error}). Download it again.")


def read_tokenizer(folder: Path) -> Any:
    tokenizers = _from_the_extra("tokenizers")
    try:
        # One that was saved after training may cut texts short, or pad them.
        stored = json.loads((folder / TOKENIZER).read_bytes())
        whole_texts = stored | {"truncation": None, "padding": None}
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(whole_texts))
        # From tokenizers 1.0, only a compiled one encodes.
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise damaged(folder / TOKENIZER, error) from error
