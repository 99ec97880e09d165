"""Other libraries' fused kernels for attention, each behind the interface of `kernel.py`."""
