"""Estimates of time and memory. They choose recipes, and never change a computed value."""
