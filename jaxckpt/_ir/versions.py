"""A plan file indexes a graph's nodes, so the graphs of earlier releases can still be made.

A change to which nodes a graph has needs a member here, and the old behaviour under that member.
`_search/plan_files.py` tries each in turn, until the graph has the fingerprint that the file holds.
"""

import enum


class GraphVersion(enum.Enum):
    CURRENT = enum.auto()
    # Casts stay after a gather (see `_sync/gather.py`). Of the rewrites in `_tracing`, it has only
    # that of `heads.py`. The calls of `vmapped.py` are inlined like any other.
    FORMAT_2 = enum.auto()
    FORMAT_1 = enum.auto()  # Nor does anything move before a head: see `_tracing/heads.py`.
    # For `z @ z.T`, the first files of format 2 have the fingerprint of a wrong graph, in which
    # both operands were cut. It has that format's nodes, and is only made to recognize those files.
    MISCUT_HEADS = enum.auto()
