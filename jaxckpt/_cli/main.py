"""The `jaxckpt` command: its arguments, and errors without a traceback."""

import argparse
import importlib
import importlib.metadata
import io
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxckpt._errors import JaxckptError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jaxckpt", description="Train under a memory budget.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {_version()}")
    commands = parser.add_subparsers(dest="command", required=True)
    _add_plan(commands)
    _add_demo(commands)
    _add_snapshots(commands)
    return parser


def _version() -> str:
    try:
        return importlib.metadata.version("jaxckpt")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _add_plan(commands: Any) -> None:
    summary = "plan a model for a budget, and exit with 1 if it cannot fit"
    usage = "%(prog)s FILE.py:FUNCTION [options]"
    plan = commands.add_parser("plan", help=summary, description=summary, usage=usage)
    plan.add_argument(
        "function",
        nargs="?",
        metavar="FILE.py:FUNCTION",
        help="or MODULE:FUNCTION. It returns (loss, params, batch), and if you like an optax "
        "optimizer as a fourth and frozen weights as a fifth. Arrays may be shapes.",
    )
    plan.add_argument(
        "--budget",
        metavar="SIZE",
        help='such as 8GiB, "min" or "device" (default: the one in --config, or else "device" '
        "for a gradient, and none for a step)",
    )
    plan.add_argument(
        "--target", metavar="NAME", help="such as tpu-v5e or gpu-h100 (default: this machine)"
    )
    plan.add_argument(
        "--config",
        type=Path,
        metavar="FILE",
        help="plan a whole training step with these settings, and with AdamW unless the function "
        "returns an optimizer (default: plan the gradient alone)",
    )
    plan.add_argument(
        "--compact",
        action="store_true",
        help="plan a whole training step, with jaxckpt.compact around its optimizer. The weights "
        "keep their dtype",
    )
    plan.add_argument(
        "--largest",
        metavar="NAME",
        help="find the largest value that fits for this integer keyword of the function, such as "
        "its rows, length or layers",
    )
    plan.add_argument("--html", metavar="FILE", help="write a page with pictures")
    plan.add_argument(
        "--json",
        nargs="?",
        const="-",
        metavar="FILE",
        help="write the figures to FILE, or with none print them and nothing else",
    )
    plan.set_defaults(refuse=plan.error)


def _add_demo(commands: Any) -> None:
    summary = "train a small GPT on a text file, under a budget that the plain step does not fit"
    demo = commands.add_parser("demo", help=summary, description=summary)
    demo.add_argument(
        "--text", type=Path, metavar="FILE", help="what to train on (default: Python's own manual)"
    )
    demo.add_argument(
        "--config", type=Path, metavar="FILE", help="the step's settings, in TOML, YAML or JSON"
    )
    demo.add_argument(
        "--budget",
        metavar="SIZE",
        help='such as 100MiB, "min" or "device" (default: the one in --config, or without '
        "a file half of the plain step's peak)",
    )
    demo.add_argument(
        "--steps",
        type=int,
        default=200,
        metavar="N",
        help="how many updates (default: %(default)s)",
    )
    demo.add_argument("--json", action="store_true", help="print only the figures, as one object")


def _add_snapshots(commands: Any) -> None:
    summary = "inspect a directory of gradient snapshots"
    snapshots = commands.add_parser("snapshots", help=summary, description=summary)
    actions = snapshots.add_subparsers(dest="action", required=True)
    for name, summary in [
        ("list", "one row for each snapshot"),
        ("show", "verify one snapshot, and show each leaf's statistics"),
        ("diff", "how far each leaf moved between two snapshots"),
    ]:
        action = actions.add_parser(name, help=summary, description=summary)
        action.add_argument("directory", metavar="DIRECTORY", help="a path, or a bucket's URL")
        if name == "show":
            action.add_argument("id", type=int, nargs="?", metavar="ID", help="default: the newest")
        if name == "diff":
            action.add_argument(
                "ids", type=int, nargs="*", metavar="ID", help="two ids (default: the newest two)"
            )
        action.add_argument("--json", action="store_true", help="print JSON in place of a table")


def _join_negative_budget(argv: Sequence[str]) -> list[str]:
    """Join `--budget -1GiB` into one word, or argparse would take the value for an option."""
    words: list[str] = []
    for word in argv:
        if words[-1:] == ["--budget"] and re.match(r"-[\d.]", word):
            words[-1] += f"={word}"
        else:
            words.append(word)
    return words


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(_join_negative_budget(sys.argv[1:] if argv is None else argv))
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name may be beyond the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # Each command has a module of its name, which loads only now, so that --help is quick.
        importlib.import_module(f"jaxckpt._cli.{options.command}").run(options)
        sys.stdout.flush()
    except BrokenPipeError:  # `head` has read enough. Python would report it again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except JaxckptError as error:
        print("jaxckpt:", error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("jaxckpt: interrupted", file=sys.stderr)
        return 130
    return 0
