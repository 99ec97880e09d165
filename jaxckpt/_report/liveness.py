"""When each temporary buffer of a compiled program is alive, and the memory that adds up to."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxckpt._graph.hlo import Array, Instruction, Module, Shape, arrays
from jaxckpt._graph.source import Line
from jaxckpt._search.measurements import Memory

_COLUMNS = 600
_MOST_TRIPS = 8  # The most trips drawn of a loop. Nested loops share that many.
_VIEWS = {"bitcast", "opt-barrier", "add-dependency", "domain"}
_UPDATES = {"dynamic-update-slice", "scatter"}
_NEVER_IN_PLACE = {"copy", "dot", "convolution", "custom-call", "transpose"}


@dataclasses.dataclass(eq=False)
class Buffer:
    array: Array
    line: Line | None
    first: int
    last: int
    temporary: bool = True


class Lifetimes(NamedTuple):
    buffers: list[Buffer]
    widths: list[float]  # The bytes that each instruction writes, which stand for its time.


class Timeline(NamedTuple):
    """A program's temporaries over its run, by the user's line, or None, that made them."""

    held: dict[Line | None, np.ndarray]  # The bytes alive in each equal part of the run.
    largest: dict[Line | None, Array]
    scale: float  # The compiler's figure for temporaries, over the most that is alive at once.

    @property
    def total(self) -> np.ndarray:
        return np.sum(list(self.held.values()), axis=0)


def timeline(module: Module, memory: Memory) -> Timeline | None:
    """The temporaries over time, scaled to peak at the compiler's figure. Returns None if the
    program has temporaries but none was found, as when the format of HLO text has changed."""
    buffers, widths = lifetimes(module)
    if not buffers:
        return None if memory.temporaries > 1024 else Timeline({None: np.zeros(_COLUMNS)}, {}, 1)
    changes: dict[Line | None, np.ndarray] = {}
    largest: dict[Line | None, Array] = {}
    for buffer in buffers:
        line, size = buffer.line, buffer.array.size
        if line not in changes:
            changes[line], largest[line] = np.zeros(len(widths) + 1), buffer.array
        changes[line][buffer.first] += size
        changes[line][buffer.last + 1] -= size
        largest[line] = max(largest[line], buffer.array, key=lambda array: array.size)
    held = {line: np.cumsum(change[:-1]) for line, change in changes.items()}
    total = np.sum(list(held.values()), axis=0)

    # Each column shows its fullest moment, so that no peak falls between two.
    ends = np.cumsum(np.add(widths, 1e-6))
    edges = np.searchsorted(ends, np.linspace(0, ends[-1], _COLUMNS + 1)).clip(max=len(ends) - 1)
    moments = [a + total[a : b + 1].argmax() for a, b in itertools.pairwise(edges)]
    scale = memory.temporaries / total.max()
    return Timeline({line: scale * each[moments] for line, each in held.items()}, largest, scale)


def lifetimes(module: Module) -> Lifetimes:
    """The lifetime of each temporary buffer in a scheduled program."""
    walk = _LivenessWalk(module)
    for result in _buffers(walk.run(module.entry, [], 1, _MOST_TRIPS)):
        result.temporary = False
    for old, new in walk.takeovers:
        if old.last == new.first and old.temporary:
            old.last -= 1
    return Lifetimes([b for b in walk.buffers if b.temporary and b.array.size], walk.widths)


def _buffers(value: Any) -> Iterator[Buffer]:
    """The buffers in a value: a buffer, a list of values, or None for an argument or a constant."""
    if isinstance(value, Buffer):
        yield value
    for part in value if isinstance(value, list) else ():
        yield from _buffers(part)


class _LivenessWalk:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.buffers: list[Buffer] = []
        self.widths: list[float] = []
        self.takeovers: list[tuple[Buffer, Buffer]] = []  # (old, new), which may share memory.

    def run(self, name: str, arguments: list[Any], repeats: float, most_trips: int) -> Any:
        """Walk a computation, which stands for `repeats` runs of it, and return its result."""
        instructions, root = self.module.computation(name)
        values: dict[str, Any] = {}
        for each in instructions:
            operands = [values.get(operand) for operand in each.operands]
            if each.opcode == "parameter":
                value = _element(arguments, int(each.arguments))
            elif each.opcode == "get-tuple-element":
                index = each.attributes.partition("index=")[2].partition(",")[0]
                value = _element(operands[0], int(index))
            elif each.opcode == "constant":
                value = None
            elif each.opcode in _VIEWS:
                value = operands[0]
            elif each.opcode == "tuple" or each.opcode.endswith("-start"):
                value = operands  # An async start holds its operands, and its end makes the result.
            elif each.opcode == "while":
                value = self._loop(each, operands[0], repeats, most_trips)
            elif each.opcode == "call":
                value = self.run(each.called("to_apply")[0], operands, repeats, most_trips)
            elif each.opcode == "conditional":
                keys = "branch_computations", "true_computation", "false_computation"
                for branch, operand in zip(each.called(*keys), operands[1:], strict=False):
                    self.run(branch, [operand], repeats, most_trips)
                value = self._execute(each, operands, 0)
            else:
                value = self._execute(each, operands, repeats)
            values[each.name] = value
        return values.get(root)

    def _loop(self, loop: Instruction, carry: Any, repeats: float, most_trips: int) -> Any:
        trips = self.module.trips(loop)
        drawn = min(trips, most_trips)
        for _ in range(drawn):
            start = len(self.widths)
            inner = repeats * trips / drawn, most_trips // drawn
            result = self.run(loop.called("body")[0], [carry], *inner)
            for made in _buffers(result):  # A trip writes its results over the carry.
                made.temporary &= made.first < start
        for old, new in zip(_parts(carry), _parts(result), strict=False):
            if isinstance(old, Buffer) and isinstance(new, Buffer):
                old.line = new.line or old.line
        for buffer in _buffers(carry):
            buffer.last = max(buffer.last, len(self.widths) - 1)
        return carry

    def _execute(self, instruction: Instruction, operands: list[Any], repeats: float) -> Any:
        now, read = len(self.widths), list(_buffers(operands))
        for buffer in read:
            buffer.last = now
        called = map(self.module.computation, instruction.called("calls"))
        fused = [i for computation in called for i in computation.instructions]
        opcodes = {i.opcode for i in (instruction, *fused)}
        updates = (i for i in (instruction, *fused) if i.opcode in _UPDATES)
        updated = {array for update in updates for array in arrays(update.shape)}
        line = self._line(instruction, fused, read, bool(updated))
        written = 0

        def make(shape: Shape) -> Any:
            nonlocal written
            if isinstance(shape, list):
                return [make(part) for part in shape]
            old = next((b for b in read if b.array.size == shape.size), None)
            if old is not None:
                read.remove(old)
            if old is not None and shape.type in {array.type for array in updated}:
                old.line = line or old.line
                return old
            self.buffers.append(new := Buffer(shape, line, now, now))
            if old is not None and not (opcodes & _NEVER_IN_PLACE):
                self.takeovers.append((old, new))
            written += shape.size
            return new

        result = make(instruction.shape)
        # Copies and fills get no width, or allocating a loop's stacks would dominate the picture.
        computes = opcodes - {"fusion", "parameter", "constant", "broadcast", "copy"}
        self.widths.append(repeats * written if computes and instruction.operands else 0)
        return result

    def _line(
        self, instruction: Instruction, fused: list[Instruction], read: list[Buffer], updates: bool
    ) -> Line | None:
        """The user's line that makes a result, or for a scan's stack the line that fills it."""
        own = self.module.line(instruction)
        others = [self.module.line(i) for i in reversed(fused)]
        if updates:
            others += [buffer.line for buffer in sorted(read, key=lambda b: -b.first)[:1]]
            return next((line for line in others if line not in (None, own)), own)
        others += [buffer.line for buffer in sorted(read, key=lambda b: -b.array.size)[:1]]
        return own or next(filter(None, others), None)


def _parts(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _element(value: Any, index: int) -> Any:
    return value[index] if isinstance(value, list) and index < len(value) else None
