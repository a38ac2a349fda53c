"""The two kinds of mistake that are the user's to mend. Any other exception is a bug."""


class RoicliError(Exception):
    """A problem described in one line: the file, the place and the mend."""


class UsageError(RoicliError):
    """The request itself is wrong, so nothing can be done (exit code 2)."""


class InputError(RoicliError):
    """One input cannot be used; the others still can (exit code 1)."""
