"""Plans and refusals in words. Nothing here is imported when the package loads."""
