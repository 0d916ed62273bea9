"""Joining a Ray cluster, or starting a private one that nothing outside this machine can reach or hear from."""

import logging
import os
import secrets
import socket
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from tempfile import TemporaryDirectory
from unittest.mock import patch
from urllib.parse import urlsplit

import ray
from ray._private import node, ray_constants

from np_cli.errors import InputError, first_line
from np_cli.runner.child import interrupted_by_sigterm

_ALWAYS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}  # the latter would upload the folder
_OBJECT_STORE_BYTES = 100_000_000  # only orders and records pass through it
_CONNECT_SECONDS = 10


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """A connection that the calling program has made already is used, and left open."""
    if ray.is_initialized():
        if address:
            raise InputError("This program is connected to Ray already.", "Leave the address out.", "--ray-address")
        yield
        return
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, _ALWAYS))
        if address is None:
            stack.enter_context(private_instance())
            folder = stack.enter_context(TemporaryDirectory(prefix="np-ray-", dir="/tmp", ignore_cleanup_errors=True))
        stack.callback(ray.shutdown)
        with interrupted_by_sigterm():  # restores the handler, which Ray replaces with one that exits on the spot
            if address is None:
                ray.init(
                    "local", include_dashboard=False, object_store_memory=_OBJECT_STORE_BYTES, _temp_dir=folder, **quiet
                )
            else:
                _join(address, quiet)
        yield


@contextmanager
def private_instance() -> Iterator[None]:
    """Ray that is started in this block binds to loopback, and takes orders only from holders of a fresh token."""
    variables = {
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",  # which works on Linux too
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
    with (
        patch.dict(os.environ, _ALWAYS | variables),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Even with the dashboard and usage statistics off, this process would query the clouds' metadata services.
        patch.object(node.Node, "start_api_server", lambda *arguments, **options: None),
    ):
        yield


def _join(address: str, options: Mapping[str, object]) -> None:
    fix = "Give the HOST:PORT that `ray start --head` printed, or leave the flag out to start Ray on this machine."
    try:
        if address != "auto":
            target = urlsplit(address if "://" in address else f"//{address}")
            if not target.hostname or not target.port:
                raise ValueError("it lacks a host or a port")
            socket.create_connection((target.hostname, target.port), _CONNECT_SECONDS).close()  # Ray tries for minutes
        ray.init(address, **options)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        cause = first_line(error).rstrip(".")
        raise InputError(f"np cannot join a Ray cluster at `{address}`: {cause}.", fix, "--ray-address") from error
