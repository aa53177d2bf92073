"""The command's exit statuses, and the exceptions that it reports without a traceback."""

EXIT_UNCHANGED = 0
EXIT_FAILED = 2
EXIT_CHANGED = 3
INPUT_ERRORS = (ValueError, TypeError, MemoryError, OSError)
