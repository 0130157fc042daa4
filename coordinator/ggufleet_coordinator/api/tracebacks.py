"""Frees what a failed call held, without waiting for the garbage collector."""


def drop_tracebacks(error: BaseException) -> None:
    """Call this once an error has been answered, and will not be logged.

    Its traceback holds the frames that it passed, and so the request. A task, a ticket or a reply
    in one of those frames often holds the error in turn.
    """
    error.__traceback__ = error.__cause__ = error.__context__ = None
