"""Other processes for the tests, and the bytes that they compare."""

import ast
import os
import random
import signal
import socket
import subprocess
import sys
import textwrap
import time
import traceback
import zlib
from multiprocessing.connection import Connection
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
MIB = 1 << 20
PATIENCE = 120  # bounds a wait for something that has to happen; it measures nothing

ROUTES = os.environ.get("RDMA_TEST_ROUTES", "memory,tcp").split(",")


def settings_for(route):
    settings = {
        "rdma_disable_memory_transport": route != "memory",
        "rdma_disable_ibverbs": route != "ibverbs",
    }
    # So that no test passes by quietly falling back.
    return settings | ({"rdma_allow_tcp_fallback": False} if route == "ibverbs" else {})


def environment(route=None, **settings):
    """For a child process. A setting of None is left at its default."""
    settings = {"rdma_host": "127.0.0.1"} | (settings_for(route) if route else {}) | settings
    variables = {f"MONARCH_{name.upper()}": str(value) for name, value in settings.items() if value is not None}
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("MONARCH_")}
    return inherited | variables | {"PYTHONPATH": os.pathsep.join([str(HERE), *sys.path[1:]])}


def pattern(size, seed=1):
    """Bytes that depend on the seed and on their place."""
    period = random.Random(seed).randbytes(min(size, 65_521))
    data = bytearray(period) * (size // max(len(period), 1) + 1)
    del data[size:]
    return data


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


PRELUDE = """
import gc, mmap, os, pickle, signal, sys, threading, time, warnings, weakref, zlib
import monarch_rdma
from monarch_rdma import *
from support import *
warnings.simplefilter("ignore", RDMATcpFallbackWarning)
warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
"""


def run(*command, status=0, **options):
    """Runs a command to its end, which has to have that status."""
    options.setdefault("env", environment())
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def run_script(source, route=None, *, prelude=PRELUDE, **settings):
    """Runs a program to its end, which has to be a good one."""
    program = prelude + textwrap.dedent(source)
    return run(sys.executable, "-c", program, env=environment(route, **settings), timeout=PATIENCE)


class Peer:
    """A Python process that runs what it is sent, in a namespace that lasts."""

    def __init__(self, route=None, *, wrapper=(), **settings):
        ours, theirs = socket.socketpair()
        with theirs:
            command = [*wrapper, sys.executable, "-c", f"import support; support.obey({theirs.fileno()})"]
            self.process = subprocess.Popen(command, env=environment(route, **settings), pass_fds=[theirs.fileno()])
        self._pipe = Connection(ours.detach())
        self.pid = self.process.pid

    def start(self, source, /, **variables):
        self._pipe.send((textwrap.dedent(source), variables))

    def finish(self):
        assert self._pipe.poll(PATIENCE), "the peer did not answer"
        value, error, trace = self._pipe.recv()
        if error is not None:
            raise error from RuntimeError(f"in the peer:\n{trace}")
        return value

    def __call__(self, source, /, **variables):
        """Runs statements there, and returns the value of the last if it is an expression."""
        self.start(source, **variables)
        return self.finish()

    def expose(self, size, seed=1, **options):
        """A buffer over `pattern(size, seed)`, which the peer knows as `data`, and itself as `buffer`."""
        source = "data = pattern(size, seed); buffer = RDMABuffer(data, **options); buffer"
        return self(source, size=size, seed=seed, options=options)

    def holds(self, expected):
        return self("zlib.crc32(data)") == zlib.crc32(expected)

    def freeze(self):
        os.kill(self.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED)

    def resume(self):
        os.kill(self.pid, signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self._pipe.close()


def obey(descriptor):
    pipe, scope = Connection(descriptor), {}
    exec(PRELUDE, scope)
    while True:
        try:
            source, variables = pipe.recv()
        except (EOFError, ConnectionError):
            return
        try:
            scope.update(variables)
            body = ast.parse(source).body
            last = body.pop().value if isinstance(body[-1], ast.Expr) else ast.Constant(None, lineno=1, col_offset=0)
            exec(compile(ast.Module(body, []), "<peer>", "exec"), scope)
            pipe.send((eval(compile(ast.Expression(last), "<peer>", "eval"), scope), None, ""))
        except Exception as error:
            pipe.send((None, error, traceback.format_exc()))


def in_fork(function):
    """Calls `function` in a forked child, and returns whether it returned a true value."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 0
    status = 1
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(PATIENCE)
        status = 0 if function() else 1
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def read(buffer, **options):
    data = bytearray(buffer.size())
    buffer.read_into(data, **options).get()
    return data
