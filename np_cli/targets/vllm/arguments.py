"""What vLLM is started with: the environment that keeps it on this machine, and the user's own flags."""

import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from np_cli.errors import SettingError

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
PRIVATE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the scheduler stays in this process; each rank of several gets its own
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}
_KEY = ("engine_arguments",)
_NPS_OWN = {
    "model": "Use `--model_dir`.",
    "tensor_parallel_size": "Use np's own `tensor_parallel_size`.",
    "gpu_memory_utilization": "Use np's own `gpu_memory_utilization`.",
    "trust_remote_code": "Use `--trust-code`.",
    "kv_cache_dtype": "Use `kv_cache_quant`, which judges an FP8 cache against the original.",
    **dict.fromkeys(("quantization", "hf_overrides", "worker_cls", "worker_extension_cls"), "Remove it."),
    **dict.fromkeys(("pipeline_parallel_size", "data_parallel_size"), "Use `tensor_parallel_size`."),
}


def engine_arguments(words: Sequence[str]) -> dict[str, Any]:
    """The user's flags as arguments of `LLM`."""
    arguments = parse_flags(words)
    for name in arguments.keys() & _NPS_OWN.keys():
        raise SettingError(f"The search sets vLLM's `{name}` itself.", _NPS_OWN[name], key=_KEY)
    return arguments


def parse_flags(words: Sequence[str]) -> dict[str, Any]:
    """By vLLM's own parser. What has its default value is left out."""
    if not words:
        return {}
    os.environ.update(PRIVATE)
    from vllm import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def refuse(message: str) -> NoReturn:
        fix = "`np search --help` lists np's flags, and `vllm serve --help=all` those of vLLM's engine."
        raise SettingError(f"vLLM's engine refuses these flags: {message}.", fix, key=_KEY)

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(add_help=False))
    parser.error = refuse
    usual, given = (vars(parser.parse_args(each)) for each in ([], list(words)))
    return {name: value for name, value in given.items() if value != usual[name]}
