"""The flags that `np roofline` and `np search` share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from np_cli.errors import InputError
from np_cli.models.source import ModelKind, ModelSource, model_kind
from np_cli.workspace.arguments import flag_name, model_argument


def flag(name: str, *others: str, **options: Any) -> Any:
    """A long flag that takes `-` or `_` between its words."""
    return typer.Option(*dict.fromkeys((flag_name(name), f"--{name}", *others)), **options)


ModelDir = Annotated[str, flag("model_dir", "--model", help="A Hugging Face folder, a hub id or a registered name.")]
TensorParallelSize = Annotated[int | None, flag("tensor_parallel_size", "--tp", "-tp", help="GPUs; by default 1.")]
Isl = Annotated[int | None, flag("isl", help="A request's input tokens; by default 8192.")]
Osl = Annotated[int | None, flag("osl", help="A request's output tokens; by default 1024.")]
Batch = Annotated[int | None, flag("batch", help="The requests that are served at once; by default 128.")]
ModesOption = Annotated[
    list[str] | None,
    flag("modes", metavar="MODE ...", help="Those to try besides native; by default all of the GPU's."),
]
MoreModes = Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")]  # an option takes only one word
KvCacheQuant = Annotated[bool, flag("kv_cache_quant", help="Also try each candidate with an FP8 KV cache.")]
GpuMemoryUtilization = Annotated[
    float | None, flag("gpu_memory_utilization", help="The share of a GPU for weights and cache; by default 0.9.")
]
TrustCodeFlag = Annotated[bool, flag("trust_code", help="Let the model's own code run.")]


def listed_modes(modes: list[str] | None, more_modes: list[str] | None) -> list[str] | None:
    """`--modes a b`, `--modes a,b` and `--modes a --modes b` are the same."""
    if more_modes and not modes:
        raise InputError(f"`{more_modes[0]}` belongs to no flag.", "Put its flag before it; `--help` lists them.")
    return [*modes, *(more_modes or ())] if modes else None


def checkpoint_argument(model_dir: str) -> ModelSource:
    """A model's config.json stands for its folder."""
    folder = str(Path(model_dir).parent) if Path(model_dir).name == "config.json" else model_dir
    source = model_argument(folder).source
    if model_kind(source.path) is not ModelKind.HUGGING_FACE:
        raise InputError("This is not a Hugging Face model.", "Give a folder with a config.json.", model_dir)
    return source
