"""Reading collectives out of a compiled program."""

import math
import re
from typing import NamedTuple

KINDS = "all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute"


class Collective(NamedTuple):
    kind: str
    values: int  # In its result.
    trips: int  # How often it runs, where the compiler knows.
    in_loop: bool


def collectives(compiled):
    blocks = re.findall(r"^(ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", compiled.as_text(), re.M | re.S)
    bodies = {name: body for _, name, body in blocks}

    def walk(name, trips, in_loop):
        for line in bodies[name].splitlines():
            if found := re.search(rf"= (.*?) ({KINDS})(-start)?\(", line):
                shapes = re.findall(r"\[([\d,]*)\]", found[1])
                values = sum(math.prod(map(int, filter(None, s.split(",")))) for s in shapes)
                yield Collective(found[2], values, trips, in_loop)
            count, loops = re.search(r'"known_trip_count":\{"n":"(\d+)"', line), " while(" in line
            for callee in set(re.findall(r"%([\w.-]+)", line.partition(" = ")[2])) & set(bodies):
                yield from walk(callee, trips * (int(count[1]) if count else 1), in_loop or loops)

    return list(walk(next(name for entry, name, _ in blocks if entry), 1, False))


def reduced_values(compiled):
    return sum(c.values * c.trips for c in collectives(compiled) if c.kind == "all-reduce")
