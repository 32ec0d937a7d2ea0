"""Failures that are reported as a message, with no traceback."""


class Failure(Exception):
    """The job could not finish, through no mistake in the command."""

    exit_code = 1


class UserError(Failure):
    """A mistake that the user can mend. The message names the cause and the fix."""

    exit_code = 2
