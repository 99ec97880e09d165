"""Which transfers a GPU's compiler has scheduled beside real work."""

import re

from jaxckpt._graph.hlo import Instruction, Module, arrays

_HEAVY_CALL = re.compile(r'custom_call_target="[^"]*(cublas|cudnn|mosaic|triton)')


def overlapped_bytes(text: str) -> int:
    """The bytes that one run of the HLO `text` moves to or from the host beside work: in transfers
    that have a matmul, a convolution or a fused kernel between their start and their end."""
    module = Module(text, ())

    def bodies(instruction: Instruction) -> list[str]:
        return instruction.called("body", "calls", "branch_computations", "to_apply")

    def is_heavy(instruction: Instruction) -> bool:
        if instruction.opcode == "dot" or _HEAVY_CALL.search(instruction.attributes):
            return True
        return any(is_heavy(x) for name in bodies(instruction) for x in module.computation(name)[0])

    def within(name: str) -> int:
        total, waiting = 0, dict[str, int]()
        for each in module.computation(name).instructions:
            parts = list(arrays(each.shape))
            if each.opcode.endswith("-start") and any(x.is_on_host for x in parts):
                waiting[each.name] = max(x.size for x in parts)
            elif each.opcode.endswith("-done"):
                waiting.pop(each.operands[0], None)
            elif waiting and is_heavy(each):
                total += sum(waiting.values())
                waiting.clear()
            if each.opcode in ("while", "call", "conditional"):
                total += module.trips(each) * sum(map(within, bodies(each)))
        return total

    return within(module.entry)
