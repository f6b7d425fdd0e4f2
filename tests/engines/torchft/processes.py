"""Processes to call functions in."""

import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress

import monarch_rdma

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torchft", "torch.distributed.tensor"])


def _start(tcp):
    monarch_rdma.configure(rdma_disable_memory_transport=tcp)
    return os.getpid()


class Process(ProcessPoolExecutor):
    def __init__(self, tcp):
        super().__init__(1, _context)
        self.pid = self(_start, tcp)

    def __call__(self, function, *arguments, **keywords):
        return self.submit(function, *arguments, **keywords).result(120)

    def signal(self, number):
        os.kill(self.pid, number)

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            self.signal(signal.SIGKILL)
        self.shutdown()
