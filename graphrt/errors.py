"""The errors that graphrt raises on purpose."""


class GraphrtError(Exception):
    """Base of every error raised on purpose. The message says where, what was found, and what to do."""
