"""Deriving the graph that one device, or one microbatch, runs of a whole batch.

`docs/planner.md` explains the method.

- `operations.py`, with `indexing.py`, `kernels.py`, `neighbours.py` and `striped.py`: how one
  operation runs on a part.
- `layout.py` and `inner_programs.py`: how a graph runs on a part, and where parts must meet.
- `exchange.py`, `run_part.py` and `sharded_update.py`: running a graph on a part.
- `find_rows.py`: finding the batch's rows.
- `axis_layout.py` and `moves.py`: a split of other axes than the rows, and what it sends.
- `stages.py`: the loops of microbatches, and what runs between them.
- `sharded_weights.py`: gathering each sharded weight where the loss uses it.
"""
