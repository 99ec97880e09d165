"""Running a graph in slices: which axes pass, how parts combine, and the loop itself."""
