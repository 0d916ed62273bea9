"""The summary of roofline, which is also roofline.json."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

from np_cli.summaries.stored import optional


@dataclass(frozen=True)
class Constants:
    """How near vLLM comes to a GPU's data sheet. `benchmarks/roofline.py` fits them to published measurements."""

    memory_efficiency: float  # the share of the peak bandwidth that kernels reach
    launch_microseconds: float  # what a kernel takes besides its work
    all_reduce_microseconds: float  # an all-reduce's latency, for each doubling of the GPUs
    all_reduce_gb_per_second: float  # what a decode step's small all-reduces reach: they cannot fill fast links


@dataclass(frozen=True)
class Gpu:
    """One GPU. Rates are dense peaks."""

    name: str
    description: str
    bf16_tflops: float
    fp8_tflops: float | None
    fp6_tflops: float | None
    fp4_tflops: float | None
    memory_tb_per_second: float
    memory_gb: float
    links: int  # 1 to a switch, or one to each peer in a mesh; 0 for a GPU that stands alone
    link_gb_per_second: float  # of each, one way
    modes: Sequence[str]
    constants: Constants
    borrowed_from: str | None = None  # whose constants these are, where the GPU has no measurements of its own
    _: KW_ONLY
    int8_tops: float | None = optional()
    architecture: str | None = optional()


@dataclass(frozen=True)
class Serving:
    """The GPUs and the load that the estimates are for."""

    hardware: Gpu
    modes: Sequence[str]
    tensor_parallel_size: int
    isl: int
    osl: int
    batch: int
    kv_cache_quant: bool
    gpu_memory_utilization: float
    _: KW_ONLY
    export_format: str | None = optional()  # with the version, it decides which kernels run
    vllm_version: str | None = optional()


@dataclass(frozen=True)
class Costs:
    """The part of a prediction that a search keeps too."""

    decode_tokens_per_second: float  # of all the sequences together; the score
    predicted_ms_per_token: float  # as one request sees it: a decode step, and its share of the others' prompts
    decode_flops: int  # of one GPU in one decode step
    decode_bytes: int  # that it moves to and from memory meanwhile
    weight_bytes: int  # of the whole model, with scales
    fits: bool  # the whole batch that was asked for
    _: KW_ONLY
    batch: int | None = optional()  # that the figures are for: as many as fit; 0 if none does, and then it is all
    time_to_first_token_ms: float | None = optional()  # of a request that need not wait
    cache_bytes: int | None = optional()  # on all GPUs, for that batch at its full length
    emulated: Sequence[str] | None = optional()  # the modes for which vLLM has no kernel, if there are any


@dataclass(frozen=True)
class Prediction(Costs):
    prefill_tokens_per_second: float
    decode_ms_per_step: float
    ceiling_ms_per_step: float  # at the data sheet's rates, with no launches and no all-reduce
    weight_bytes_per_gpu: int
    cache_bytes_per_gpu: int  # for that batch at its full length
    largest_batch: int  # that fits


@dataclass(frozen=True)
class RooflineCandidate(Prediction):
    modes: Mapping[str, str]  # by partition
    needs_calibration: bool


@dataclass(frozen=True)
class RooflineSummary(Serving):
    model_type: str
    parameters: int
    parameters_by_partition: Mapping[str, int]
    method: str  # "per_operator", or "aggregate_memory" for an unknown architecture
    basis: str
    candidates: Sequence[RooflineCandidate]  # fastest first
    version: str = "1.0"
