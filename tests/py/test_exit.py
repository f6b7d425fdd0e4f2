"""Python ends a daemon thread wherever it is. If that is inside torch, the process aborts."""

import textwrap

import pytest

from support import run_script

pytestmark = pytest.mark.host_only

WORK = """
import subprocess, torch
working = threading.Event()
def work(*_):
    assert threading.current_thread().name.startswith("monarch_rdma")
    working.set()
    until = time.monotonic() + 0.5
    while time.monotonic() < until:
        torch.ones(1 << 20)
    print("done")
def elsewhere(handle, call):
    source = f"import monarch_rdma as m; h = m.{type(handle).__name__}.from_bytes({handle.to_bytes()!r}); {call}.get()"
    subprocess.run([sys.executable, "-c", source], check=True)
"""

MOMENTS = {
    "releasing dropped memory": """
        class Memory(bytearray):
            __del__ = work
        elsewhere(RDMABuffer(Memory(8)), "h.drop()")
    """,
    "in a callback": """
        counter = RDMASignal()
        counter.wait(1).add_done_callback(work)
        elsewhere(counter, "m.RDMAAction().signal(h).submit()")
    """,
    "freeing a read that nobody has kept": """
        class Object:
            def state_dict(self): return {}
            def load_state_dict(self, state): forgotten.wait()
        weights, forgotten = StateDictBuffer({"step": 1}), threading.Event()
        weakref.finalize(weights.read_into(Object()), work).atexit = False
        forgotten.set()
    """,
}


@pytest.mark.parametrize("moment", MOMENTS)
def test_exit_waits_for_a_thread_of_ours_that_is(moment):
    done = run_script(WORK + textwrap.dedent(MOMENTS[moment]) + "assert working.wait(30)", "memory")
    assert (done.stdout, done.stderr) == ("done\n", "")


def test_exit_handler_that_runs_after_ours_can_still_await():
    source = """
        import asyncio, atexit
        async def wait():
            waiting = counter.wait(1).as_asyncio()
            RDMAAction().signal(counter).submit()
            print(await waiting)
        atexit.register(lambda: asyncio.run(wait()))
        counter = RDMASignal()
    """
    done = run_script(source, "memory")
    assert (done.stdout, done.stderr) == ("1\n", "")


def test_clearing_the_exit_handlers_stops_no_thread():
    source = """
        import atexit
        counter = RDMASignal()
        waiting = counter.wait(1).as_concurrent()
        atexit._clear()
        RDMAAction().signal(counter).submit()
        print(waiting.result())
    """
    assert run_script(source, "memory").stdout == "1\n"
