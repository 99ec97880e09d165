"""The `jaxckpt` command: its arguments, and errors without a traceback."""

import argparse
import os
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

    summary = "inspect a directory of gradient snapshots"
    snapshots = commands.add_parser("snapshots", help=summary, description=summary)
    actions = snapshots.add_subparsers(dest="action", required=True)
    for name, summary in [
        ("list", "one row for each snapshot"),
        ("show", "verify one snapshot, and show each leaf's statistics"),
        ("diff", "how far each leaf moved between two snapshots"),
    ]:
        action = actions.add_parser(name, help=summary, description=summary)
        action.add_argument("directory", metavar="DIRECTORY")
        if name == "show":
            action.add_argument("id", type=int, nargs="?", metavar="ID", help="default: the newest")
        if name == "diff":
            action.add_argument(
                "ids", type=int, nargs="*", metavar="ID", help="two ids (default: the newest two)"
            )
        action.add_argument("--json", action="store_true", help="print JSON in place of a table")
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


def _run(options: argparse.Namespace) -> None:
    if options.command == "demo":
        from jaxckpt._cli import demo

        demo.run(options.text, options.budget, options.steps, options.json, options.config)
    else:
        from jaxckpt._cli import snapshots

        ids = getattr(options, "ids", []) if getattr(options, "id", None) is None else [options.id]
        snapshots.run(options.action, options.directory, ids, options.json)


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(_join_negative_budget(sys.argv[1:] if argv is None else argv))
    try:
        _run(options)
        sys.stdout.flush()
    except BrokenPipeError:  # `head` has read enough. Python would report it again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except JaxckptError as error:
        print(f"jaxckpt: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("jaxckpt: interrupted", file=sys.stderr)
        return 130
    return 0
