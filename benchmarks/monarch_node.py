"""A node as one of Monarch's actors, the only place where its buffers work."""

from typing import Any

from monarch.actor import Actor, endpoint

from .nodes import Node


class MonarchNode(Actor):
    def __init__(self, name: str) -> None:
        self._node = Node(name)

    @endpoint
    def run(self, *arguments: Any) -> Any:
        return self._node.call(*arguments)
