"""Running a program whose largest arrays are in host memory, a part at a time."""
