"""Messages by which low-level modules tell higher ones what happened, without importing them.

A message's class is its topic. `dispatch/observing/messages.py` has those about operators.
"""

import collections
from collections.abc import Callable
from typing import Any, TypeVar

Message = TypeVar("Message")
Listener = Callable[[Message], None]

listeners: dict[type, list[Listener[Any]]] = collections.defaultdict(list)


class Reset:
    """A broadcast that asks each subscribed module to return its global state to the defaults."""


def subscribe(topic: type[Message], listener: Listener[Message]) -> None:
    """Call `listener` with every message of a class, for the rest of the process."""
    listeners[topic].append(listener)


def publish(message: object) -> None:
    """Give a message to its class's listeners, on this thread."""
    for listener in listeners[type(message)]:
        listener(message)
