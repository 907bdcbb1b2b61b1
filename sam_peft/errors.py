"""The error that commands print without a traceback."""


class UserError(Exception):
    """A problem that the user can mend. The message names the file and the cause."""
