"""The levers. `_search/lever.py` has their interface."""

from jaxckpt._levers.call import Call
from jaxckpt._levers.offload import OffloadedSegment
from jaxckpt._levers.passes import Passes
from jaxckpt._levers.scan import ScanRuns
from jaxckpt._levers.segment import Segment
from jaxckpt._levers.slices import Slices
from jaxckpt._levers.solver import SolverCheckpoints
from jaxckpt._levers.strips import Strips
from jaxckpt._search.lever import Lever

# Where moves have equal estimates, the search takes the move of the earlier lever.
LEVERS: list[type[Lever]] = [
    Segment,
    OffloadedSegment,
    ScanRuns,
    Call,
    Slices,
    Passes,
    Strips,
    SolverCheckpoints,
]
