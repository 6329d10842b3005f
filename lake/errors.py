"""The failures that trying again will not mend. Any other exception from this package is transient."""


class LakeError(Exception):
    """The user must act. The message is one line: what, where, and what to do next."""


class RivalWriter(LakeError):
    """Another daemon or export has written where this one meant to."""


class TypeClash(LakeError):
    """A column's values do not fit the type that the table has for it."""
