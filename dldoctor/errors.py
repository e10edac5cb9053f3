"""Errors that the user can fix."""


class InputError(Exception):
    """Invalid input. The message is one line that names the cause and the remedy."""
