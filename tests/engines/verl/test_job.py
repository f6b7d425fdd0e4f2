"""verl's registry, manager and workers under a real Ray, as examples/engines/verl_update.py sets them up."""

import os
import signal
import subprocess
import sys
import time

import pytest
import ray
import verl_update
from verl.checkpoint_engine import CheckpointEngineManager
from verl_update import Server, Trainer, configure, start_replica, start_workers

from monarch_rdma import configure as configure_rdma
from monarch_rdma import stats


class FailingServer(Server):
    """Fails after a few weights at step 100, and dies there at step 200. Many buckets are left, so nobody finishes."""

    async def update_weights(self, weights, global_steps, **_):
        if global_steps in (100, 200):
            for _ in range(3):
                await anext(weights)
            if global_steps == 200:
                os.kill(os.getpid(), signal.SIGKILL)
            raise RuntimeError("the server is out of memory")
        await super().update_weights(weights)


def call(workers, function):
    return ray.get([worker.__ray_call__.remote(function) for worker in workers], timeout=120)


def test_example_runs():
    printed = subprocess.run([sys.executable, verl_update.__file__], check=True, stdout=subprocess.PIPE, text=True)
    assert printed.stdout.count("has the 19 weights") == 4


def test_rollouts_have_each_steps_bytes_through_failures_and_changes_of_replicas(request):
    ray.init(num_cpus=5, include_dashboard=False)
    request.addfinalizer(ray.shutdown)
    rollout = "actor_rollout_ref.rollout."
    settings = [
        rollout + "checkpoint_engine.update_weights_bucket_megabytes=1",  # less than the embedding
        f"+{rollout}checkpoint_engine.engine_kwargs.monarch_rdma.timeout=3600",  # so no failure is found by waiting
    ]
    config = configure(*settings, rollout + "tensor_model_parallel_size=2")
    trainers, steady = start_workers(Trainer, 2, config.checkpoint_engine), start_replica(config, Server())
    failing = start_replica(configure(*settings, rollout + "tensor_model_parallel_size=1"), FailingServer())
    manager = CheckpointEngineManager(config.checkpoint_engine, trainers, [failing])
    seen = []

    def update(step):
        sent = trainers.execute_all_sync("train")[0]
        assert len(sent) == 19 and not any(sent.items() & earlier.items() for earlier in seen)
        seen.append(sent)
        manager.update_weights(global_steps=step)
        workers = [worker for replica in manager.replicas for worker in replica.workers]
        for loaded in call(workers, lambda worker: worker.loaded()):
            assert list(loaded.items()) == list(sent.items())
        assert not any(call(trainers.workers + workers, lambda _: stats()["buffers"]))

    def wait_until_all_have_given_up(workers):
        deadline = time.monotonic() + 60
        while any(call(trainers.workers + workers, lambda _: stats()["buffers"])):
            assert time.monotonic() < deadline
            time.sleep(0.1)

    update(1)
    manager.add_replicas([steady])
    update(2)
    assert all(moved["memory"] > 3e6 > moved["tcp"] for moved in call(steady.workers, lambda _: stats()["bytes"]))
    call(failing.workers + steady.workers, lambda _: configure_rdma(rdma_disable_memory_transport=True))
    update(3)
    assert all(moved["tcp"] > 3e6 for moved in call(steady.workers, lambda _: stats()["bytes"]))

    with pytest.raises(ray.exceptions.RayTaskError, match=r"out of memory|the update has failed"):
        update(100)
    wait_until_all_have_given_up(failing.workers + steady.workers)
    update(101)
    with pytest.raises(ray.exceptions.RayError):
        update(200)
    wait_until_all_have_given_up(steady.workers)
    manager.remove_replicas([failing])
    update(201)
