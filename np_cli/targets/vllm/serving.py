"""The command that serves a checkpoint, with all that its kernels and the search assumed. Nothing heavy is imported."""

from np_cli.errors import InputError
from np_cli.formats.precision import Precision
from np_cli.search.export_formats import ServeCommand
from np_cli.search.kernels import Architecture, ExportFormat, LayerKind, Server, Support, minor_version
from np_cli.search.layout import ModelLayout
from np_cli.search.mix import Mix
from np_cli.search.modes import PRECISIONS, Mode
from np_cli.summaries.search import Deployment
from np_cli.targets.vllm.kernels import KERNELS

_USUAL_BATCH = 256  # the least that vLLM allows by default on any GPU

Use = tuple[Precision | None, LayerKind]


def command_for_mix(layout: ModelLayout, mix: Mix, format: ExportFormat | None, deployment: Deployment) -> ServeCommand:
    """Without a format, it is for the source as it is."""
    uses: list[Use] = [(group.precision(mix.mode_of(group)), group.kind) for group in layout.groups if format]
    uses = list(dict.fromkeys(uses + [(PRECISIONS[Mode.FP8], layout.cache_kind)] * (mix.kv_cache is Mode.FP8)))
    version = minor_version(deployment.vllm_version) if deployment.vllm_version else KERNELS.newest
    architecture = Architecture(deployment.architecture) if deployment.architecture else None
    server = Server(KERNELS, version, architecture, format or ExportFormat.QUARK)
    rules = {use: server.rule(*use) for use in uses}
    for use in (use for use, rule in rules.items() if not rule.support.serves):
        raise InputError(
            f"The mix cannot be served: {server.describe(*use)}.", "Choose the other format, or other modes."
        )
    emulated = (server.describe(*use) for use, rule in rules.items() if rule.support is Support.EMULATED)
    options = {
        "tensor-parallel-size": deployment.tensor_parallel_size > 1 and deployment.tensor_parallel_size,
        "kv-cache-dtype": mix.kv_cache is Mode.FP8 and "fp8",
        "gpu-memory-utilization": deployment.gpu_memory_utilization,
        "max-num-seqs": deployment.batch > _USUAL_BATCH and deployment.batch,
        "max-model-len": deployment.limits_length and "auto",
    }
    environment = tuple(sorted({each for rule in rules.values() for each in rule.environment}))
    needed = sorted({each for rule in rules.values() for each in rule.flags})
    given = {word.partition("=")[0].replace("_", "-") for word in deployment.arguments}
    flags = [
        word
        for name, value in options.items()
        if value and f"--{name}" not in given
        for word in (f"--{name}", str(value))
    ]
    flags += [flag for flag in needed if flag.partition("=")[0] not in given]
    flags += ["--trust-remote-code"] * deployment.trust_code
    warnings = tuple(f"{each}: it saves the memory, but is slower than native." for each in emulated)
    return ServeCommand(environment, ("vllm", "serve"), (*flags, *deployment.arguments), warnings)
