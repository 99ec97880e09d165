"""From a Python function to a flat graph with bytes and costs. Nothing here plans."""
