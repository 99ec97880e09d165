"""The `jaxckpt` command: its arguments, and errors without a traceback."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from jaxckpt._errors import JaxckptError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jaxckpt", description="Train under a memory budget.")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "train a small GPT on a text file, under a budget that the plain step does not fit"
    demo = commands.add_parser("demo", help=summary, description=summary)
    demo.add_argument(
        "--text", type=Path, metavar="FILE", help="what to train on (default: Python's own manual)"
    )
    demo.add_argument(
        "--budget",
        metavar="SIZE",
        help='such as 100MiB, "min" or "device" (default: half of the plain step\'s peak)',
    )
    demo.add_argument(
        "--steps",
        type=int,
        default=200,
        metavar="N",
        help="how many updates (default: %(default)s)",
    )
    demo.add_argument("--json", action="store_true", help="print only the figures, as one object")
    return parser


def _join_negative_budget(argv: Sequence[str]) -> list[str]:
    """argparse would take the value in `--budget -1GiB` for an option, and name the wrong cause."""
    words: list[str] = []
    for word in argv:
        if words[-1:] == ["--budget"] and re.match(r"-[\d.]", word):
            words[-1] += f"={word}"
        else:
            words.append(word)
    return words


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(_join_negative_budget(sys.argv[1:] if argv is None else argv))
    try:
        from jaxckpt._cli import demo

        demo.run(options.text, options.budget, options.steps, options.json)
    except JaxckptError as error:
        print(f"jaxckpt: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("jaxckpt: interrupted", file=sys.stderr)
        return 130
    return 0
