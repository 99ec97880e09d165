"""Running a graph in slices: which axes go through it, how parts combine, and the loop itself."""
