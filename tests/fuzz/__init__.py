"""A differential fuzzer: random programs, rewritten at random, against plain JAX.

`python -m tests.fuzz FIRST STOP` runs those seeds, and `tests/test_fuzz.py` has a fixed set.
"""
