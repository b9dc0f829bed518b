"""Runs a test's function on several processes, over gloo on the CPU and over NCCL on one GPU."""

import atexit
import contextlib
import datetime
import gc
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
import warnings

import torch
import torch.distributed as dist

import shardstep.torch as sst

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
_teams = {}

# Ranks are forked from a process that has made the slow imports, and has not touched a GPU.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["pytest", "shardstep.torch", "torch.distributed.checkpoint", "torch.distributed.fsdp"]
)


def serve(pipe, device, backend, rank, world_size, folder):
    # NCCL lets ranks share a card if each seems to be on a host of its own.
    os.environ.update(LOOPBACK, NCCL_HOSTID=f"rank{rank}", OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    warnings.simplefilter("error", RuntimeWarning)
    dist.init_process_group(
        backend or ("gloo" if device == "cpu" else "cpu:gloo,cuda:nccl"),
        f"file://{folder}/store",
        datetime.timedelta(seconds=60),
        world_size,
        rank,
    )
    comm = sst.communicator()
    while task := pipe.recv():
        function, arguments = task
        gc.collect()
        gc.freeze()  # As in conftest.py.
        torch.manual_seed(0)
        try:
            with torch.device(device):
                pipe.send((True, function(comm, *arguments)))
        except BaseException:
            pipe.send((False, f"rank {rank}: {traceback.format_exc()}"))
        torch.cuda.empty_cache()  # Other workers' ranks share the card.


class Team:
    def __init__(self, device, world_size, backend):
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(world_size):
            ours, theirs = _context.Pipe()
            arguments = theirs, device, backend, rank, world_size, self.folder.name
            process = _context.Process(target=serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)
        atexit.register(self.stop)

    def run(self, function, *arguments):
        """Return each rank's result, or None for one that exited."""
        for pipe in self.pipes:
            pipe.send((function, arguments))
        results, waiting, deadline = {}, list(self.pipes), time.monotonic() + 150
        while waiting:
            ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
            assert ready, "the ranks hang"
            for pipe in ready:
                waiting.remove(pipe)
                with contextlib.suppress(EOFError):
                    passed, results[pipe] = pipe.recv()
                    assert passed, results[pipe]
        self.exited = len(self.pipes) - len(results)
        return [results.get(pipe) for pipe in self.pipes]

    def stop(self):
        for process in self.processes:
            process.kill()
        self.folder.cleanup()


def run_on_ranks(device, world_size, function, *arguments, exits=None, backend=None):
    """Call `function(comm, *arguments)` on each rank. With `exits`, on new processes."""
    key = device, world_size, backend
    team = (_teams.pop(key, None) if exits is None else None) or Team(*key)
    try:
        results = team.run(function, *arguments)
        assert team.exited == (exits or 0), f"{team.exited} ranks exited"
    except BaseException:
        team.stop()
        raise
    if exits is None:
        _teams[key] = team
    else:
        team.stop()
    return results


def stop_ranks():
    while _teams:
        _teams.popitem()[1].stop()
