"""The search from a budget to a plan. It knows levers and variants by their interfaces alone."""
