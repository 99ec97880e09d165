"""The variants that any program can have. `_search/variant.py` has their interface."""
