"""Keeps KeyboardInterrupt out of code that it would break."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Hold Ctrl-C and SIGTERM back until the block ends.

    A signal mask would not do: a child would inherit it, and other threads take signals too.
    """
    received: list[int] = []

    def deliver() -> None:
        for number in received:
            signal.raise_signal(number)

    with ExitStack() as stack:
        stack.callback(deliver)
        if threading.current_thread() is threading.main_thread():  # Only it is interrupted.
            for number in (signal.SIGINT, signal.SIGTERM):
                handler = signal.signal(number, lambda number, _: received.append(number))
                stack.callback(signal.signal, number, handler)
        yield


@contextmanager
def ctrl_c_calls(stop: Callable[[], None]) -> Iterator[threading.Event]:
    """Make the first Ctrl-C set the event and call `stop`. A second one interrupts as usual.

    A KeyboardInterrupt inside gRPC's stream reader can leave its lock held, and then every later
    call on the channel hangs. `stop` gets a thread of its own, because a handler runs in the middle
    of whatever the main thread is doing under that lock.
    """
    pressed = threading.Event()
    usual = signal.getsignal(signal.SIGINT)

    def handle(*_: object) -> None:
        signal.signal(signal.SIGINT, usual)
        pressed.set()
        threading.Thread(target=stop, daemon=True).start()

    if usual is signal.SIG_IGN:  # A shell starts its background jobs so.
        yield pressed
        return
    signal.signal(signal.SIGINT, handle)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, usual)
