"""What besides a job shapes its result: np's own source, the libraries and the machine."""

import hashlib
import os
import platform
from functools import cache
from importlib import metadata
from pathlib import Path

from np_cli.machine.devices import GPU_RUNTIMES, cpu_threads, list_devices
from np_cli.targets.table import TARGETS

# Besides each target's runtime.
_LIBRARIES = (
    "compressed-tensors",
    "datasets",
    "lm-eval",
    "ml-dtypes",
    "numpy",
    "onnx",
    "onnx-ir",
    "onnxscript",
    "pillow",
    "pyarrow",
    "safetensors",
    "soxr",
    "tokenizers",
    "torch",
    "torchao",
    "transformers",
)
THREAD_VARIABLES = ("NP_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


@cache
def source_digest() -> str:
    package, digest = Path(__file__).parent.parent, hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        digest.update(path.relative_to(package).as_posix().encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()


@cache
def library_versions() -> dict[str, str]:
    """The installed libraries' versions, from their metadata, since importing them would take seconds."""
    names = sorted({*_LIBRARIES, *GPU_RUNTIMES, *(target.package or target.library for target in TARGETS.values())})
    return {name: found.version for name in names for found in list(metadata.distributions(name=name))[:1]}


@cache
def device_descriptions() -> dict[str, str]:
    return {device.name: device.description for device in list_devices()}


def thread_settings() -> dict[str, str]:
    """Spelt out, so that a task computes alike on a machine with more cores, and under a scheduler's own defaults."""
    own = {name: os.environ[name] for name in THREAD_VARIABLES if name in os.environ}
    return {"OMP_NUM_THREADS": str(cpu_threads())} | own | {"NP_THREADS": str(cpu_threads())}


def machine_identity() -> str:
    return f"{platform.node()}, {device_descriptions()['cpu']}, {cpu_threads()} threads"
