"""Golden pickles, and handles as bytes. The files in golden/ never change.

Each is named after the release that wrote it, except for checksummed.json, which has today's formats.
"""

import json
import pickle
import sys
from pathlib import Path

import pytest

import monarch_rdma
from pickles import PROTOCOLS, facts, format_version, outline
from releases import COMMITS, RELEASES, Release
from support import run

pytestmark = [pytest.mark.host_only, pytest.mark.timeout(900)]

HERE = Path(__file__).parent
GOLDEN = {path.stem: json.loads(path.read_text()) for path in sorted(HERE.glob("golden/*.json"))}
SAMPLES = {f"{commit}-{name}": sample for commit, samples in GOLDEN.items() for name, sample in samples.items()}


@pytest.mark.parametrize("name", SAMPLES)
def test_golden_pickle_means_what_it_meant_and_can_be_passed_on(name):
    for protocol in PROTOCOLS:
        thing = pickle.loads(bytes.fromhex(SAMPLES[name]["pickles"][str(protocol)]))
        assert facts(thing) == SAMPLES[name]["facts"]
        assert facts(pickle.loads(pickle.dumps(thing, protocol))) == SAMPLES[name]["facts"]


@pytest.mark.parametrize("name", [name for name, sample in SAMPLES.items() if "bytes" in sample])
def test_golden_bytes_mean_what_they_meant_and_are_what_their_pickles_hold(name):
    data = bytes.fromhex(SAMPLES[name]["bytes"])
    assert facts(getattr(monarch_rdma, SAMPLES[name]["facts"]["class"]).from_bytes(data)) == SAMPLES[name]["facts"]
    assert {pickle.loads(bytes.fromhex(pickled)).to_bytes() for pickled in SAMPLES[name]["pickles"].values()} == {data}


@pytest.mark.parametrize("commit", GOLDEN)
def test_golden_pickles_are_what_the_release_writes(commit):
    def outlines(samples):
        return {(name, p): outline(bytes.fromhex(s["pickles"][p])) for name, s in samples.items() for p in s["pickles"]}

    wrapper = Release(commit).wrapper if commit in COMMITS else []
    written = outlines(json.loads(run(*wrapper, sys.executable, HERE / "pickles.py").stdout))
    assert outlines(GOLDEN[commit]).items() <= written.items()


@pytest.mark.parametrize("release", RELEASES, ids=COMMITS)
@pytest.mark.parametrize("kind", ["RDMASignal", "TensorBuffer", "StateDictBuffer"])
def test_pickle_of_a_later_format_asks_for_an_upgrade(release, spawn, kind):
    state = pickle.dumps((200, "who knows"), 2)[2:-1]
    instance = pickle.GLOBAL + f"monarch_rdma\n{kind}\n".encode() + pickle.EMPTY_TUPLE + pickle.NEWOBJ
    later = instance + state + pickle.BUILD + pickle.STOP
    assert format_version(later) == 200
    for holder in (spawn(wrapper=release.wrapper), spawn()):
        with pytest.raises(ValueError, match="upgrade monarch_rdma"):
            holder("pickle.loads(later)", later=later)
