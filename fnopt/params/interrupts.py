"""Holding Ctrl-C and SIGTERM while something is changed in place."""

import _signal  # pyright: ignore[reportMissingImports]  # `signal` wraps it in enums, which cost 20 times the call.
import _thread
import functools
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, ClassVar, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_DELAY = 0.01
"""Seconds until a postponed signal is delivered, unless a call comes first."""


class _Process:
    """What all calls share. cloudpickle copies the globals of a wrapper from `postponed`, but refers to a class."""

    handlers: ClassVar[dict[int, Any]] = {}
    consumed: ClassVar[list[Any]] = []
    waiting: ClassVar[dict[int, None]] = {}


def postponed(function: Callable[P, T]) -> Callable[P, T]:
    """Let a function that donates its arguments return its results before Ctrl-C or a SIGTERM handler runs.

    Until an array given to `once_consumed` is gone, as while compiling, a signal is handled at once. After that it
    waits for the next such call or for a timer, since the caller has yet to store the results. The wrapper is a plain
    function because Python looks for signals after a call to any other callable.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if _Process.handlers or threading.get_ident() != threading.main_thread().ident:
            return function(*args, **kwargs)
        while _Process.waiting:
            _deliver(_signal.raise_signal)
        try:
            for number in (_signal.SIGTERM, _signal.SIGINT):
                if callable(handler := _signal.getsignal(number)):
                    _Process.handlers[number] = handler
                    _signal.signal(number, _receive)
            return function(*args, **kwargs)
        finally:
            # Nothing that could run a handler may come after this block.
            handlers = list(_Process.handlers.items())
            try:
                for number, handler in handlers:
                    _signal.signal(number, handler)
                _Process.handlers.clear()
                _Process.consumed.clear()
            except KeyboardInterrupt:  # It came as soon as its handler was back.
                _Process.handlers.clear()
                _Process.consumed.clear()
                _postpone(_signal.SIGINT)

    return call


def once_consumed(array: Any) -> None:
    """Inside `postponed`, name an array that is about to be donated."""
    if _Process.handlers and threading.get_ident() == threading.main_thread().ident:
        _Process.consumed.append(array)


def _receive(number: int, frame: FrameType | None) -> None:
    if any(getattr(array, "is_deleted", bool)() for array in _Process.consumed):
        _postpone(number)
    else:
        _Process.handlers[number](number, frame)


def _postpone(number: int) -> None:
    _Process.waiting[number] = None
    _thread.start_new_thread(_deliver_later, ())  # A `Thread` waits to be started, and could be interrupted meanwhile.


def _deliver_later() -> None:
    time.sleep(_DELAY)
    _deliver(_interrupt_main)


def _interrupt_main(number: int) -> None:
    if hasattr(_signal, "pthread_kill"):  # Only a real signal ends a sleep.
        _signal.pthread_kill(threading.main_thread().ident, number)
    else:
        _thread.interrupt_main(number)  # pyright: ignore[reportArgumentType]


def _deliver(send: Callable[[int], None]) -> None:
    try:
        number = _Process.waiting.popitem()[0]
    except KeyError:
        return
    send(number)


class HeldSignals:
    """A context in which the Python handlers of SIGINT and SIGTERM wait. Each runs once on exit, if its signal came.

    Only the main thread runs handlers, so in any other this does nothing. A signal without a Python handler is left
    alone: it is ignored, or it ends the process and nothing is left to see a change half made. Use an instance once.
    """

    __slots__ = ("_handlers", "_waiting")

    def __enter__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._waiting: dict[int, FrameType | None] | None = {}
        try:
            for number in (_signal.SIGINT, _signal.SIGTERM):
                if callable(handler := _signal.getsignal(number)):
                    self._handlers[number] = handler
                    try:
                        _signal.signal(number, self._receive)
                    except ValueError:  # This is not the main thread.
                        del self._handlers[number]
                        return
        except BaseException:  # A signal that was not yet held.
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        waiting = self._waiting or {}
        try:
            for number, handler in self._handlers.items():
                _signal.signal(number, handler)
        finally:
            self._waiting = None
            self._deliver(waiting)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self._waiting is None:  # The other signal cut the exit short, and left this handler in place.
            self._handlers[number](number, frame)
        else:
            self._waiting[number] = frame

    def _deliver(self, waiting: dict[int, FrameType | None]) -> None:
        """In order of arrival. A handler that raises does not keep the next from running."""
        if waiting:
            number = next(iter(waiting))
            try:
                self._handlers[number](number, waiting.pop(number))
            finally:
                self._deliver(waiting)
