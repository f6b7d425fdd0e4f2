"""Peers that run the same code together."""

from concurrent.futures import ThreadPoolExecutor

from support import Peer


class Group(list):
    def __init__(self, size):
        super().__init__(Peer() for _ in range(size))
        for rank, peer in enumerate(self):
            peer("None", rank=rank)

    def __call__(self, source, /, **variables):
        for peer in self:
            peer.start(source, **variables)
        with ThreadPoolExecutor(len(self)) as pool:  # which takes every answer, even if one is an error
            answers = [pool.submit(peer.finish) for peer in self]
        return [answer.result() for answer in answers]

    def kill(self):
        for peer in self:
            peer.kill()
