import importlib
import json
import re
from unittest.mock import MagicMock
from unittest.mock import patch as patch_object

import pytest
import torch
import transformers

from np_cli.search.kernels import ExportFormat

CHOOSE_KERNELS = (
    "mxfp4",
    "quark.quark_moe",
    "quark.schemes.quark_w8a8_fp8",
    "quark.schemes.quark_ocp_mx",
    "compressed_tensors.schemes.compressed_tensors_w8a8_fp8",
    "compressed_tensors.schemes.compressed_tensors_w4a4_mxfp4",
    "compressed_tensors.schemes.compressed_tensors_w4a4_nvfp4",
    "compressed_tensors.schemes.compressed_tensors_wNa16",
    "compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_w4a4_nvfp4",
    "compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_w4a4_mxfp4",
    "compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_w8a8_fp8",
)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """Gives the model that vLLM builds from a folder, with the weights loaded and not yet rearranged for a kernel."""
    import vllm
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers import quantization
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

    rendezvous = tmp_path_factory.mktemp("vllm") / "rendezvous"

    def loaded(folder):
        if "Qwen3_5" in (folder / "config.json").read_text():
            pytest.importorskip("torchvision", reason="vLLM's Qwen3.5 imports it")
        # Importing the class here spares vLLM inspecting it in a process of its own.
        (name,) = json.loads((folder / "config.json").read_text())["architectures"]
        vllm.ModelRegistry.register_model(name, vllm.ModelRegistry.models[name].load_model_cls())
        arguments = {"dtype": "bfloat16", "enforce_eager": True, "max_model_len": 64, "skip_tokenizer_init": True}
        with patch_object("vllm.triton_utils.HAS_TRITON", True):  # from 0.34 it asks for triton-cpu, to run
            config = vllm.EngineArgs(model=str(folder), **arguments).create_engine_config()
        any_cache = patch_object.object(CPUAttentionBackend, "supports_kv_cache_dtype")
        with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16), any_cache:
            distributed.destroy_model_parallel()  # a dense model's groups lack the one for experts
            distributed.init_distributed_environment(1, 0, f"file://{rendezvous}", 0, "gloo")
            distributed.ensure_model_parallel_initialized(1, 1)
            model = initialize_model(config)
            get_model_loader(config.load_config).load_weights(model, config.model_config)
        # vLLM registers its own config classes for some models, with which transformers cannot build them.
        transformers.CONFIG_MAPPING._extra_content.clear()
        return model

    with pytest.MonkeyPatch.context() as patch:
        for name in CHOOSE_KERNELS:
            replace_kernels(importlib.import_module(f"{quantization.__name__}.{name}"), patch)
        for method in ExportFormat:
            reader = quantization.get_quantization_config(method)
            patch.setattr(reader, "_check_scheme_supported", staticmethod(lambda *_, **__: True))
        yield loaded
    distributed.cleanup_dist_env_and_memory()


def replace_kernels(module, patch):
    for name in vars(module):
        if re.fullmatch(r"(init|choose)_\w+_kernel", name):
            patch.setattr(module, name, MagicMock(return_value=MagicMock(__name__="kernel")))
        elif re.fullmatch(r"select_\w+_backend", name):
            none = getattr(module, "Mxfp4MoeBackend", MagicMock()).NONE if "mxfp4" in name else MagicMock()
            patch.setattr(module, name, MagicMock(return_value=(none, MagicMock())))
