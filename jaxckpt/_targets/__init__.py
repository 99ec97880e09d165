"""Hardware, present or not: its limits, its roofline, its compiler and the compiler's options."""
