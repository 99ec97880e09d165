"""Mixed precision: weights are cast, and other values are narrowed where they meet them."""
