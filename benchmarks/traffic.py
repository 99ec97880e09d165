"""What one device computes and sends, read from a compiled CPU program."""

import math
import re

import numpy as np

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.+?) ([\w-]+)\((.*)")
_SHAPE = re.compile(r"[a-z]+(\d*)\w*\[([\d,]*)\]")
# What one device sends, over the size of the result, in a ring of n.
_SENT = {
    "all-reduce": lambda n: 2 * (n - 1) / n,
    "all-gather": lambda n: (n - 1) / n,
    "reduce-scatter": lambda n: n - 1,
    "all-to-all": lambda n: (n - 1) / n,
    "collective-permute": lambda n: 1,
}


def on_one_device(compiled, devices):
    """The FLOPs of matmuls and convolutions, and the bytes sent. Every trip of a loop of known
    length counts, and any other loop once. Each collective is taken to span all `devices`.
    """
    computations, current = {}, None
    for line in compiled.as_text().splitlines():
        if header := re.match(r"(ENTRY )?%(\S+) \(.*\{$", line):
            current = computations["ENTRY" if header[1] else header[2]] = {}
        elif current is not None and (found := _INSTRUCTION.match(line)):
            current[found[1]] = found.groups()[1:]

    def arrays(shape):
        return [
            (int(bits or 8) // 8, [int(n) for n in dims.split(",") if n])
            for bits, dims in _SHAPE.findall(shape)
        ]

    def total(name):
        sums, instructions = np.zeros(2), computations[name]
        for shape, op, rest in instructions.values():
            if op in ("dot", "convolution"):
                kernel = arrays(instructions[re.findall(r"%([\w.-]+)", rest)[1]][0])[0][1]
                if op == "dot":
                    axes = re.search(r"rhs_contracting_dims=\{([\d,]*)", rest)
                    depth = math.prod(
                        kernel[int(axis)] for axis in (axes[1] if axes else "").split(",") if axis
                    )
                else:
                    depth = (
                        math.prod(kernel)
                        // kernel[re.search(r"dim_labels=\w+_(\w+)->", rest)[1].index("o")]
                    )
                sums[0] += 2 * math.prod(arrays(shape)[0][1]) * depth
            elif op in _SENT:
                sums[1] += _SENT[op](devices) * sum(
                    size * math.prod(dims) for size, dims in arrays(shape)
                )
            called = [
                total(callee)
                for callee in re.findall(r"%([\w.-]+)", rest.partition(")")[2])
                if callee in computations
            ]
            trips = re.search(r'known_trip_count":\{"n":"(\d+)', rest)
            if called:
                sums += (
                    np.max(called, 0)
                    if op == "conditional"
                    else np.sum(called, 0) * (int(trips[1]) if trips else 1)
                )
        return sums

    return tuple(total("ENTRY"))
