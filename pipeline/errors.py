"""Failures that are reported as a message, with no traceback."""

import errno
import os

# Errors that come from a path which the user gave.
PATH_MISTAKES = {errno.EACCES, errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EROFS, errno.ENAMETOOLONG}


class Failure(Exception):
    """The job could not finish, through no mistake in the command."""

    exit_code = 1


class UserError(Failure):
    """A mistake that the user can mend. The message names the cause and the fix."""

    exit_code = 2


class Diverged(Failure):
    """Every rank has found that training cannot go on."""


class Stopped(Failure):
    """Told to stop before the end. The same command goes on."""

    exit_code = os.EX_TEMPFAIL


class Lost(Failure):
    """A rank hung, died or was cut off. Starting again may well succeed."""

    exit_code = os.EX_UNAVAILABLE


class Signalled(KeyboardInterrupt):
    """A stop signal outside the training loop. No library's `except Exception` catches it."""


def as_failure(error: BaseException) -> Failure | None:
    """What to tell the user, unless the error is a bug."""
    if isinstance(error, Signalled):
        return Stopped(f"Stopped by {error}. Finished work is kept: run the same command to go on.")
    if not isinstance(error, OSError):
        return error if isinstance(error, Failure) else None
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return Failure(f"The disk is full ({error}). Finished work is kept: make room, and run the same command.")
    if error.errno in PATH_MISTAKES:
        return UserError(f"{error}. Check the path and its permissions.")
    return Failure(f"{error}. Mend that, and run this again.")
