"""From the graph of a whole batch to that of one part of it: a device's, or a microbatch's.

`docs/planner.md` explains the method. The files, each of which uses only those before it:

- `split.py`: an axis in equal parts.
- `operations.py`, with `indexing.py` and `kernels.py`: how one operation runs on a part.
- `layout.py` and `bodies.py`: how a graph does, and where parts must meet.
- `exchange.py` and `run.py`: running that.
- `rows.py`: finding the batch's rows.
- `stages.py`: the loops of microbatches, and what runs between them.
"""
