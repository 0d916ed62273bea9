"""Running one piece of work in a process for each device, joined by torch.distributed."""

import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from multiprocessing.queues import SimpleQueue
from pathlib import Path
from typing import TypeVar

import torch
from torch import distributed, multiprocessing

from np_cli.errors import NpError, StepError, first_line
from np_cli.machine.devices import CPU
from np_cli.progress import Progress, silent

T = TypeVar("T")
_PATIENCE = timedelta(hours=6)  # one rank may wait while another solves a huge layer


def on_ranks(work: Callable[[str, Progress], T], devices: Sequence[str], scratch: Path, progress: Progress) -> T:
    """The first rank's result. If one fails, the others are stopped, and its error is raised."""
    messages = multiprocessing.get_context("spawn").SimpleQueue()
    threads = max(1, torch.get_num_threads() // len(devices))
    torch.save(work, scratch / "work")  # as an argument, each sample would hold a file of shared memory open
    running = multiprocessing.spawn(_run, (devices, scratch, threads, messages), len(devices), join=False)
    results: list[T] = []

    def read_messages() -> None:
        while not messages.empty():
            match messages.get():
                case Exception() as error:
                    raise error from None
                case ("progress", *facts):
                    progress(*facts)
                case ("result", result):
                    results.append(result)

    try:
        while not running.join(timeout=0.2):
            read_messages()
    except multiprocessing.ProcessExitedException as error:
        raise StepError(
            f"The process on {devices[error.error_index]} ended: {error}.", "Check that it has enough memory."
        ) from error
    finally:
        for process in running.processes:
            process.kill()
        read_messages()
    return results[0]


def _run(rank: int, devices: Sequence[str], scratch: Path, threads: int, messages: SimpleQueue) -> None:
    torch.set_num_threads(threads)
    loopback = "lo0" if os.uname().sysname == "Darwin" else "lo"  # the ranks are on one machine
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    if devices[rank] != CPU:
        torch.cuda.set_device(devices[rank])
    backend = "gloo" if len(set(devices)) < len(devices) or CPU in devices else "nccl"  # which takes each GPU once
    store = distributed.FileStore(str(scratch / "rendezvous"), len(devices))
    distributed.init_process_group(backend, store=store, rank=rank, world_size=len(devices), timeout=_PATIENCE)
    try:
        work = torch.load(scratch / "work", weights_only=False)
        result = work(devices[rank], silent if rank else lambda *facts: messages.put(("progress", *facts)))
    except Exception as error:
        is_portable = isinstance(error, NpError | OSError)
        messages.put(
            error if is_portable else StepError(f"On {devices[rank]}: {type(error).__name__}: {first_line(error)}")
        )
        raise
    if rank == 0:
        messages.put(("result", result))
    distributed.destroy_process_group()
