"""What the scripts' command lines share."""

import argparse
import functools
from pathlib import Path

import jaxckpt

say = functools.partial(print, flush=True)


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def count_or_auto(text: str) -> int | str:
    return text if text == "auto" else count(text)


def local_folder(text: str) -> Path:
    if "://" in text:  # `Path` would take it for a folder named "gs:".
        raise argparse.ArgumentTypeError(f"{text!r} is a URL. Give a folder on this machine")
    return Path(text)


def new_folder(text: str) -> Path:
    if any(local_folder(text).glob("*")):
        raise argparse.ArgumentTypeError(f"{text!r} is not empty. Give a new folder")
    return Path(text)


def check_budget(budget: str) -> None:
    try:
        jaxckpt.MemoryOptimizationConfig(max_memory_usage=budget)
    except jaxckpt.ConfigError as error:
        raise jaxckpt.ConfigError(str(error).replace("max_memory_usage", "--budget")) from None
