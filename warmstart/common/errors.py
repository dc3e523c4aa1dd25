"""Exceptions for expected failures, as opposed to bugs."""


class UserError(Exception):
    """An error that the user can fix. The message gives the cause and the fix."""


class BadEvent(ValueError):
    """An invalid event or row, which a retry cannot fix. The message becomes the dead-letter reason."""


class TransientBadEvent(BadEvent):
    """An event that is invalid under the current time or settings, and that a later reading might accept."""


class Unavailable(Exception):
    """A service is temporarily unavailable. The caller commits nothing and retries."""
