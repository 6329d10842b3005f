"""The most that we accept from kdb+. Each is well above what sites send, and is checked before allocating."""

MAX_MESSAGE_BYTES = 2**30
MAX_NESTING = 32
MAX_COLUMNS = 2048
