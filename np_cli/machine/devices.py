"""This machine's processors. Nothing heavy is imported, and no GPU is initialized."""

import os
import platform
import re
import shutil
import subprocess
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import psutil

from np_cli.errors import InputError

CPU = "cpu"
CHOOSE_CPU = "Set `gpu_device: cpu` in project.yaml or run.detail.yaml, or pass `--gpu-device cpu`."
INSTALL_GPU_RUNTIME = "Replace onnxruntime with onnxruntime-gpu (NVIDIA) or onnxruntime-migraphx (AMD)."
_INSTALL_GPU_TORCH = "Install a build of torch for CUDA or ROCm."
GPU_RUNTIMES = ("onnxruntime-gpu", "onnxruntime-rocm", "onnxruntime-migraphx")
_AMD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
_DRM = Path("/sys/class/drm")


@dataclass(frozen=True)
class Device:
    name: str  # as `gpu_device` spells it
    description: str
    memory_bytes: int


@dataclass(frozen=True)
class _InstalledGpu:
    description: str
    memory_bytes: int
    uuid: str = ""


def list_devices() -> list[Device]:
    """The CPU, then each GPU that this process may use."""
    gpus = [Device(f"cuda:{index}", gpu.description, gpu.memory_bytes) for index, gpu in enumerate(_gpus())]
    return [Device(CPU, _cpu_name(), psutil.virtual_memory().total), *gpus]


def resolve_devices(names: str, *, for_torch: bool = False) -> tuple[str, ...]:
    """The devices of a comma-separated list."""
    return tuple(resolve_device(name, for_torch=for_torch) for name in names.split(","))


def resolve_device(name: str, *, for_torch: bool = False) -> str:
    """`cpu` or `cuda:N`. `auto` takes a GPU only if the installed ONNX Runtime, or PyTorch, was built for one."""
    if "," in name:
        problem = "Only a Hugging Face model with no graph step can be spread over several GPUs."
        raise InputError(problem, "Name one device.")
    name = name.strip().lower()
    if name == CPU:
        return CPU
    if name == "auto":
        return "cuda:0" if _gpus() and (_torch_has_gpu() if for_torch else _has_gpu_runtime()) else CPU
    match = re.fullmatch(r"cuda(?::(\d+))?", name)
    if not match:
        raise InputError(f"Unknown device '{name}'.", "Write auto, cpu or cuda:N (for AMD GPUs too).")
    index, count = int(match[1] or 0), len(_gpus())
    if index >= count:
        present = f"only {', '.join(f'cuda:{each}' for each in range(count))}" if count else "no GPU"
        raise InputError(f"There is no {name}: this machine has {present}.", CHOOSE_CPU)
    if for_torch and not _torch_has_gpu():
        raise InputError(f"The installed PyTorch cannot use {name}.", f"{_INSTALL_GPU_TORCH} Or: {CHOOSE_CPU}")
    return f"cuda:{index}"


def passed_over_gpu(name: str, *, for_torch: bool = False) -> str | None:
    """Why `auto` is the CPU on a machine that has a GPU, if it is."""
    if name != "auto" or not (gpus := _gpus()) or resolve_device(name, for_torch=for_torch) != CPU:
        return None
    library, fix = ("PyTorch", _INSTALL_GPU_TORCH) if for_torch else ("ONNX Runtime", INSTALL_GPU_RUNTIME)
    return f"`auto` is cpu: the installed {library} cannot use the {gpus[0].description}. {fix}"


def cpu_threads() -> int:
    """One for each physical core that this process may use, within its container's quota. NP_THREADS overrides."""
    if (asked := os.environ.get("NP_THREADS", "")).isdecimal() and int(asked):
        return int(asked)
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    if quota := re.match(r"(\d+) (\d+)", _read(Path("/sys/fs/cgroup/cpu.max"))):
        limits.append(max(1, int(quota[1]) // int(quota[2])))
    return min(limits)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _cpu_name() -> str:
    match = re.search(r"model name\s*: (.+)", _read(Path("/proc/cpuinfo")))
    return match[1] if match else platform.processor() or platform.machine()


def _has_gpu_runtime() -> bool:
    return any(True for name in GPU_RUNTIMES for _ in metadata.distributions(name=name))


def _torch_has_gpu() -> bool:
    """Read from its version file: importing it would take seconds."""
    version = _read(Path(str(metadata.distribution("torch").locate_file("torch/version.py"))))
    return re.search(r"^(cuda|hip)\b.*= ['\"]", version, re.MULTILINE) is not None


def _gpus() -> list[_InstalledGpu]:
    nvidia = _visible(_nvidia_gpus(), "CUDA_VISIBLE_DEVICES")
    hip = "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in os.environ else "CUDA_VISIBLE_DEVICES"
    return nvidia or _visible(_visible(_amd_gpus(), "ROCR_VISIBLE_DEVICES"), hip)


def _visible(gpus: list[_InstalledGpu], variable: str) -> list[_InstalledGpu]:
    """The GPUs that an environment variable lists. As in CUDA, the list ends at its first entry that names none."""
    if variable not in os.environ:
        return gpus
    chosen = []
    for entry in map(str.strip, os.environ[variable].split(",")):
        if entry.startswith("MIG-"):  # a slice of a GPU, which nvidia-smi's table leaves out
            found = gpus[:1]
        else:
            found = [gpu for at, gpu in enumerate(gpus) if entry == str(at) or (entry and gpu.uuid.startswith(entry))]
        if not found:
            break
        chosen.append(found[0])
    return chosen


def _nvidia_gpus() -> list[_InstalledGpu]:
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name,memory.total,uuid", "--format=csv,noheader,nounits"]
    table = subprocess.run(query, capture_output=True, text=True, check=False).stdout
    rows = re.findall(r"^(.+), (.+), (GPU-\S+)$", table, re.MULTILINE)
    return [
        _InstalledGpu(name, int(mebibytes) * 2**20 if mebibytes.isdigit() else 0, uuid)
        for name, mebibytes, uuid in rows
    ]


def _amd_gpus() -> list[_InstalledGpu]:
    gpus = []
    for node in sorted(_AMD_NODES.glob("[0-9]*"), key=lambda node: int(node.name)):
        if re.search(r"simd_count [1-9]", _read(node / "properties")):  # the other nodes are CPUs
            memory = re.search(r"size_in_bytes (\d+)", _read(node / "mem_banks/0/properties"))
            minor = re.search(r"drm_render_minor (\d+)", _read(node / "properties"))
            product = _read(_DRM / f"renderD{minor[1]}" / "device" / "product_name").strip() if minor else ""
            name = (product or _read(node / "name").strip()).removeprefix("AMD ")
            gpus.append(_InstalledGpu(f"AMD {name}", int(memory[1]) if memory else 0))
    return gpus
