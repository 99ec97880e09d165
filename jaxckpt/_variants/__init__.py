"""The variants of a whole program, one to a file. `_search/variant.py` has their interface."""
