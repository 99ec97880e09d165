"""The command line. Nothing here is imported when the package loads."""
