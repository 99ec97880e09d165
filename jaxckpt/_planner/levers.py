"""The levers that act on a node with bodies. A new one is a new file and a line here."""

from jaxckpt._planner import calls, loops

LEVERS = (loops.LEVER, calls.LEVER)
