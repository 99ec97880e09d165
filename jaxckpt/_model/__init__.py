"""Estimates of time and memory. Every plan is compiled, so none of them decides a result."""
