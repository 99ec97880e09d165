"""Reading the text of a compiled program: its instructions in order, and where each came from."""

import codecs
import functools
import math
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple, TypeAlias

from jaxckpt._graph.source import Line


class Array(NamedTuple):
    type: str  # Such as "f32[8,128]".
    size: int  # Bytes of device memory, so 0 on the host or in a TPU's scratch space.
    is_on_host: bool = False


Shape: TypeAlias = Array | list["Shape"]


class Instruction(NamedTuple):
    name: str
    shape: Shape
    opcode: str
    arguments: str  # The text between the brackets.
    attributes: str

    @property
    def operands(self) -> list[str]:
        return re.findall(r"%([\w.-]+)", self.arguments)

    def called(self, *keys: str) -> list[str]:
        """The computations that the attributes `keys` name."""
        found = re.findall(rf"\b(?:{'|'.join(keys)})=(\{{[^}}]*|%[\w.-]+)", self.attributes)
        return re.findall(r"%([\w.-]+)", " ".join(found))


class Computation(NamedTuple):
    instructions: list[Instruction]
    root: str


_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", re.M | re.S)
_INSTRUCTION = re.compile(r"^ +(ROOT )?%([\w.-]+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)", re.M)
_SHAPE_PART = re.compile(r"(\w+)\[([^\]]*)\](\{[^}]*\})?|([()])")
_FILE = re.compile(r'^(\d+) "(.*)"$', re.M)
_LOCATION = re.compile(r"^(\d+) \{file_name_id=(\d+) function_name_id=\d+ line=(\d+)", re.M)
_FRAME = re.compile(r"^(\d+) \{file_location_id=(\d+) parent_frame_id=(\d+)", re.M)


class Module:
    """A compiled program's text, with its instructions traced back to `own`, the loss's lines."""

    def __init__(self, text: str, own: Collection[Line]) -> None:
        found = _COMPUTATION.findall(text)
        self._texts = {name: body for _, name, body in found}
        self.entry = next((name for entry, name, _ in found if entry), "")
        names = text.partition("\nFileNames\n")[2].partition("\n\n")[0]
        files = {id: _unescape(name) for id, name in _FILE.findall(names)}
        lines = {id: Line(files.get(f, ""), int(n)) for id, f, n in _LOCATION.findall(text)}
        frames = [(int(id), lines[at], int(parent)) for id, at, parent in _FRAME.findall(text)]
        none = frames[0][2] if frames else 0  # XLA prints each parent's id plus one.
        self._lines: dict[int, Line | None] = {}
        places = set(map(_place, own))
        for id, line, parent in frames:  # A caller comes before its callee.
            self._lines[id] = line if _place(line) in places else self._lines.get(parent - none)
        self.computation = functools.cache(self._parse)

    def line(self, instruction: Instruction) -> Line | None:
        """The innermost line of the loss that led to an instruction."""
        frame = re.search(r"\bstack_frame_id=(\d+)", instruction.attributes)
        return self._lines.get(int(frame[1])) if frame else None

    def trips(self, loop: Instruction) -> int:
        """How often a `while` runs its body, or 1 if that is not known."""
        if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.attributes):
            return max(int(known[1]), 1)
        # The TPU compiler does not say, but a scan's condition holds just one number.
        tests = [i for name in loop.called("condition") for i in self.computation(name)[0]]
        limits = [i.arguments for i in tests if i.opcode == "constant" and i.arguments.isdigit()]
        return max(int(limits[0]), 1) if len(limits) == 1 else 1

    def _parse(self, name: str) -> Computation:
        found = _INSTRUCTION.findall(self._texts.get(name, ""))
        instructions = [Instruction(id, _shape(shape), *rest) for _, id, shape, *rest in found]
        return Computation(instructions, next((id for root, id, *_ in found if root), ""))


def arrays(shape: Shape) -> Iterator[Array]:
    if isinstance(shape, Array):
        yield shape
    else:
        for part in shape:
            yield from arrays(part)


def _place(line: Line) -> tuple[str, int]:
    """A line by its file's base name, since JAX can be set to strip the directories for XLA."""
    return Path(line.file).name, line.number


def _shape(text: str) -> Shape:
    stack: list[list[Shape]] = [[]]
    for dtype, sizes, layout, bracket in _SHAPE_PART.findall(text):
        if bracket == "(":
            stack.append([])
        elif bracket:
            inner = stack.pop()
            stack[-1].append(inner)
        else:
            bits = int(width[0]) if (width := re.search(r"\d+", dtype)) else 8
            size = math.prod(map(int, re.findall(r"\d+", sizes))) * bits // 8
            elsewhere = re.search(r"S\([1-9]", layout)
            stack[-1].append(Array(f"{dtype}[{sizes}]", 0 if elsewhere else size, "S(5)" in layout))
    return stack[0][0] if stack[0] else []


def _unescape(name: str) -> str:
    """Decode a file's name, which XLA writes as C would, with octal escapes for its bytes."""
    return os.fsdecode(codecs.decode(name.encode(), "unicode_escape").encode("latin-1"))
