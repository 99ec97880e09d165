"""Hardware, present or not: its limits, its roofline, its compiler and that one's options."""
