"""What vLLM does with each precision that np writes, by GPU, kind of layer, format and version.

It was read in the source of the versions that it covers, and none of it has been seen on a GPU. The first rule
that applies counts. Nothing heavy is imported.
"""

from functools import partial

from np_cli.search.kernels import AMD, Architecture, ExportFormat, KernelRule, KernelTable, LayerKind, Support

_kernel, _weights_only, _emulated, _fails, _misread = (partial(KernelRule, each) for each in Support)
_A100, _L40S, _H100, _B200, _MI300, _MI355 = ((each,) for each in Architecture)
_BEFORE_B200 = _A100 + _L40S + _H100
_NVIDIA = _BEFORE_B200 + _B200
_QUARK, _COMPRESSED = ((each,) for each in ExportFormat)
_DENSE, _EXPERTS, _GPT_OSS, _CACHE, _SINKS = ((each,) for each in LayerKind)
_ANY = _DENSE + _EXPERTS
_FP8, _MXFP4 = ("fp8", "ptpc_fp8", "fp8_block"), ("mxfp4", "mxfp4a16")
_W8A16 = ("w8a16_32", "w8a16_64", "w8a16_128", "w8a16_channel")
_BY_CHANNEL = ("w8a16_channel", "int4_channel")
_INTEGERS = ("int4", "int4_channel", "w4a8", "w8a8_grouped", "int8", "int8_static", *_W8A16)
_AITER = ("VLLM_ROCM_USE_AITER=1",)

# Places in the package `vllm`, as file:name.
_LINEAR = "model_executor/kernels/linear/__init__.py"
_ORACLE = "model_executor/layers/fused_moe/oracle"
_QUARK_CODE = "model_executor/layers/quantization/quark"
_COMPRESSED_CODE = "model_executor/layers/quantization/compressed_tensors"
_COMPRESSED_SCHEMES = f"{_COMPRESSED_CODE}/compressed_tensors.py"
_COMPRESSED_EXPERTS = f"{_COMPRESSED_CODE}/compressed_tensors_moe/compressed_tensors_moe.py:get_moe_method"
_GROUPS_ONLY = f"{_COMPRESSED_CODE}/compressed_tensors_moe/compressed_tensors_moe_wna16.py:__init__"
_MX_EXPERTS = f"{_ORACLE}/mxfp4.py:select_mxfp4_moe_backend"
_DEEP_GEMM = "utils/deep_gemm.py:is_deep_gemm_e8m0_used"
_ATTENTION = "v1/attention/backends"
_GPT_OSS_LOADER = "model_executor/models/gpt_oss.py"

_FP8_RULES = (
    _fails(_FP8, _DENSE, f"{_QUARK_CODE}/schemes/quark_w8a8_fp8.py:get_min_capability", _A100, _QUARK),
    _weights_only(_FP8, _DENSE, f"{_LINEAR}:_POSSIBLE_WFP8A16_KERNELS", _A100),
    _weights_only(("fp8_block",), _DENSE, f"{_LINEAR}:_POSSIBLE_FP8_BLOCK_KERNELS", _L40S),
    # DeepGEMM would round the weights again, to scales that are powers of two.
    _kernel(("fp8_block",), _ANY, _DEEP_GEMM, _H100, environment=("VLLM_USE_DEEP_GEMM_E8M0=0",)),
    _kernel(("fp8_block",), _ANY, _DEEP_GEMM, _B200, environment=("VLLM_USE_DEEP_GEMM=0",)),
    _kernel(_FP8, _DENSE, f"{_LINEAR}:_POSSIBLE_FP8_KERNELS"),
    _weights_only(_FP8, _EXPERTS, f"{_ORACLE}/fp8.py:select_fp8_moe_backend", _A100),
    _kernel(_FP8, _EXPERTS, f"{_ORACLE}/fp8.py:select_fp8_moe_backend"),
)
_INTEGER_RULES = (
    # CUTLASS is chosen, and raises in the first forward pass.
    _fails(("int8", "int8_static"), _DENSE, f"{_LINEAR}:_POSSIBLE_INT8_KERNELS", _B200),
    _kernel(("int8", "int8_static"), _DENSE, f"{_LINEAR}:_POSSIBLE_INT8_KERNELS"),
    _kernel(("int8",), _EXPERTS, f"{_ORACLE}/int8.py:select_int8_moe_backend"),
    _fails(("int8_static", "w4a8", "w8a8_grouped"), _EXPERTS, _COMPRESSED_EXPERTS),
    _fails(("w4a8",), _DENSE, f"{_COMPRESSED_SCHEMES}:_is_fp8_w4a8", _H100, until=30),
    _weights_only(
        ("w4a8", "w8a8_grouped"), _DENSE, f"{_COMPRESSED_CODE}/schemes/compressed_tensors_wNa8.py:create_weights"
    ),
    _fails(("w8a16_32", "w8a16_64"), _DENSE, f"{_LINEAR}:choose_mp_linear_kernel", AMD, until=34),
    _kernel(("int4", "int4_channel", *_W8A16), _DENSE, f"{_LINEAR}:choose_mp_linear_kernel"),
    _fails(_BY_CHANNEL, _EXPERTS, _GROUPS_ONLY, AMD),
    _kernel(_BY_CHANNEL, _EXPERTS, _GROUPS_ONLY, _H100, since=32, flags=("--moe-backend=marlin",)),
    _kernel(("int4", "int4_channel", *_W8A16), _EXPERTS, f"{_ORACLE}/int_wna16.py:select_wna16_moe_backend"),
)
_NVFP4_RULES = (
    _kernel(("nvfp4",), _DENSE, f"{_LINEAR}:init_nvfp4_linear_kernel", _B200),
    _kernel(("nvfp4",), _EXPERTS, f"{_ORACLE}/nvfp4.py:select_nvfp4_moe_backend", _B200),
    _weights_only(("nvfp4",), _ANY, f"{_LINEAR}:_POSSIBLE_NVFP4_KERNELS", _BEFORE_B200),
    _emulated(("nvfp4",), _ANY, f"{_LINEAR}:_POSSIBLE_NVFP4_KERNELS", AMD),
    _kernel(("nvfp4a16",), _ANY, f"{_LINEAR}:init_nvfp4_linear_kernel", _NVIDIA),
    _fails(("nvfp4a16",), _ANY, f"{_LINEAR}:init_nvfp4_linear_kernel", AMD),
)
_MX_DENSE_RULES = (
    _kernel(("mxfp4",), _DENSE, f"{_LINEAR}:init_mxfp4_linear_kernel", _B200 + _MI355),
    _weights_only(("mxfp4",), _DENSE, f"{_LINEAR}:init_mxfp4_linear_kernel", _BEFORE_B200),
    _emulated(("mxfp4",), _DENSE, f"{_LINEAR}:init_mxfp4_linear_kernel", _MI300),
    # It is taken for mxfp4, so that its activations are rounded wherever a kernel can.
    _kernel(("mxfp4a16",), _DENSE, f"{_LINEAR}:init_mxfp4_linear_kernel", _A100 + _L40S),
    _kernel(("mxfp4a16",), _DENSE, f"{_LINEAR}:init_mxfp4_linear_kernel", _NVIDIA, flags=("--linear-backend=marlin",)),
    _emulated(("mxfp4a16",), _DENSE, f"{_LINEAR}:init_mxfp4_linear_kernel", _MI300, since=36),
    _misread(("mxfp4a16",), _DENSE, f"{_COMPRESSED_SCHEMES}:_get_scheme_from_parts", AMD),
    _kernel(("mxfp4_fp8",), _DENSE, f"{_QUARK_CODE}/schemes/quark_w4a8_mxfp4_fp8.py:QuarkW4A8_MXFP4_FP8", _MI355),
    _emulated(("mxfp4_fp8",), _DENSE, f"{_QUARK_CODE}/schemes/quark_w4a8_mxfp4_fp8.py:QuarkW4A8_MXFP4_FP8"),
    _weights_only(("mxfp6_e2m3",), _DENSE, f"{_LINEAR}:_POSSIBLE_MXFP6_KERNELS", _NVIDIA, since=31),
    _emulated(("mxfp6_e2m3",), _DENSE, f"{_LINEAR}:_POSSIBLE_MXFP6_KERNELS"),
)
_MX_EXPERT_RULES = (
    _fails(_MXFP4, _EXPERTS, _COMPRESSED_EXPERTS, AMD, _COMPRESSED, until=35),
    _kernel(_MXFP4, _EXPERTS, _MX_EXPERTS, _MI355, environment=_AITER),
    _emulated(_MXFP4, _EXPERTS, _MX_EXPERTS, _MI300),
    _fails(("mxfp4",), _EXPERTS, _MX_EXPERTS, _NVIDIA, _QUARK, until=33),
    _kernel(("mxfp4",), _EXPERTS, _MX_EXPERTS, _B200),
    _weights_only(("mxfp4",), _EXPERTS, _MX_EXPERTS, _BEFORE_B200, _QUARK, flags=("--moe-backend=marlin",)),
    _weights_only(("mxfp4",), _EXPERTS, _COMPRESSED_EXPERTS, _BEFORE_B200),
    _misread(("mxfp4a16",), _EXPERTS, _COMPRESSED_EXPERTS, _B200, until=35),
    _kernel(("mxfp4a16",), _EXPERTS, _COMPRESSED_EXPERTS, _NVIDIA),
    # Its kernel takes only gpt-oss's activation function. From 0.34 even the emulation may fail.
    _emulated(("mxfp4_fp8",), _EXPERTS, _MX_EXPERTS),
    _emulated(("mxfp6_e2m3",), _EXPERTS, f"{_QUARK_CODE}/quark_moe.py:QuarkOCP_MX_MoEMethod"),
)
_QUARK_LOADER, _OTHER_LOADER = (f"{_GPT_OSS_LOADER}:_load_weights_{each}" for each in ("quark", "other"))
_GPT_OSS_RULES = (
    _misread(("native",), _GPT_OSS, _QUARK_LOADER, formats=_QUARK),  # it skips them
    _kernel(("native",), _GPT_OSS, _OTHER_LOADER),
    _fails((*_FP8, *_MXFP4, *_INTEGERS, "nvfp4", "nvfp4a16"), _GPT_OSS, _OTHER_LOADER, formats=_COMPRESSED),
    _fails(("fp8_block", "mxfp6_e2m3"), _GPT_OSS, _QUARK_LOADER),
    _fails(_FP8, _GPT_OSS, f"{_ORACLE}/fp8.py:select_fp8_moe_backend", _A100),
    # Other backends would separate gate from up by halves.
    _kernel(_FP8, _GPT_OSS, _QUARK_LOADER, flags=("--moe-backend=triton",)),
    _kernel(("mxfp4a16",), _GPT_OSS, _MX_EXPERTS, _B200, until=33, flags=("--moe-backend=marlin",)),
    _kernel(("mxfp4a16",), _GPT_OSS, _MX_EXPERTS),
    _kernel(("mxfp4", "mxfp4_fp8"), _GPT_OSS, _MX_EXPERTS, _MI355, environment=_AITER),
    _fails(("mxfp4", "mxfp4_fp8"), _GPT_OSS, _MX_EXPERTS, _NVIDIA),
    _emulated(("mxfp4", "mxfp4_fp8"), _GPT_OSS, _MX_EXPERTS),
)
_KV, _CACHES, _rounding = ("fp8",), _CACHE + _SINKS, partial(_kernel, rounds_queries=True)
_CACHE_RULES = (
    # Its scales are not doubled for this GPU's kind of FP8, so the upper half of the range is clipped.
    _misread(_KV, _CACHES, f"{_COMPRESSED_SCHEMES}:CompressedTensorsKVCacheMethod", _MI300, _COMPRESSED, until=34),
    _fails(_KV, _SINKS, f"{_ATTENTION}/triton_attn.py:TritonAttentionImpl", _A100),
    _rounding(_KV, _SINKS, f"{_ATTENTION}/triton_attn.py:supports_quant_query_input", _L40S),
    _rounding(_KV, _SINKS, f"{_ATTENTION}/triton_attn.py:supports_quant_query_input", AMD, since=33),
    _rounding(_KV, _CACHES, f"{_ATTENTION}/flash_attn.py:supports_quant_query_input", _H100),
    _rounding(_KV, _CACHES, f"{_ATTENTION}/flashinfer.py:get_q_data_type", _B200),
    _kernel(_KV, _CACHES, "model_executor/layers/quantization/kv_cache.py:BaseKVCacheMethod"),
)
_MX_RULES = (*_MX_DENSE_RULES, *_MX_EXPERT_RULES)
KERNELS = KernelTable(
    "vLLM", (*_FP8_RULES, *_INTEGER_RULES, *_NVFP4_RULES, *_MX_RULES, *_GPT_OSS_RULES, *_CACHE_RULES), 30, 36
)
