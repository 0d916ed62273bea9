import re
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import pytest

from np_cli.errors import InputError
from np_cli.formats.presets import FLOAT_PRESETS, INTEGER_PRESETS
from np_cli.search.export_formats import held_modes
from np_cli.search.kernels import Architecture, ExportFormat, LayerKind, Server, minor_version, scheme_of
from np_cli.search.mix import Mix
from np_cli.search.modes import PRECISIONS, Mode, Partition
from np_cli.summaries.search import Deployment
from np_cli.targets.vllm.kernels import KERNELS
from np_cli.targets.vllm.serving import command_for_mix
from np_cli.targets.vllm.target import VLLM
from tests.search.test_discovery import layout

QUARK, COMPRESSED = ExportFormat


def test_a_rule_with_a_source_covers_all_that_np_writes():
    written = [(format, PRECISIONS[mode]) for format in ExportFormat for mode in held_modes(format)[1:]]
    written += [(COMPRESSED, each) for each in (*FLOAT_PRESETS, *INTEGER_PRESETS)]
    versions, kinds = (
        range(KERNELS.oldest, KERNELS.newest + 1),
        set(LayerKind) - {LayerKind.CACHE, LayerKind.SINKS_CACHE},
    )
    for (format, precision), version, architecture, kind in product(written, versions, Architecture, kinds):
        server = Server(KERNELS, version, architecture, format)
        assert server.rule(precision, kind).source, (architecture, server.describe(precision, kind))
    assert all(scheme_of(precision) == mode for mode, precision in PRECISIONS.items())


@pytest.mark.vllm
@pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed")
def test_each_rules_source_is_in_the_installed_vllm():
    root, version = Path(find_spec("vllm").origin).parent, minor_version(VLLM.installed_version)
    for rule in (rule for rule in KERNELS.rules if rule.since <= version <= rule.until):
        file, name = rule.source.split(":")
        assert re.search(rf"\b{name}\b", (root / file).read_text()), rule.source


@pytest.mark.parametrize(
    ("modes", "format", "deployment", "line"),
    [
        ({"mlp": "ptpc_fp8"}, QUARK, Deployment("gfx942"), "vllm serve 'a b'"),
        (
            {"mlp": "mxfp4", "kv_cache": "fp8"},
            QUARK,
            Deployment("gfx950", "0.30", 8, 512, 0.8, limits_length=True),
            "VLLM_ROCM_USE_AITER=1 vllm serve 'a b' --tensor-parallel-size 8 --kv-cache-dtype fp8 "
            "--gpu-memory-utilization 0.8 --max-num-seqs 512 --max-model-len auto",
        ),
        (
            {"mlp": "mxfp4"},
            QUARK,
            Deployment("sm90", limits_length=True, trust_code=True, arguments=("--max_model_len=99",)),
            "vllm serve 'a b' --moe-backend=marlin --trust-remote-code --max_model_len=99",
        ),
    ],
)
def test_the_serve_line_has_all_that_was_assumed(tmp_path, modes, format, deployment, line):
    mix = Mix({Partition(partition): Mode(mode) for partition, mode in modes.items()})
    assert command_for_mix(layout(tmp_path, "mixtral"), mix, format, deployment).line("a b") == line


def test_what_the_gpu_emulates_is_named_and_what_it_cannot_run_is_refused(tmp_path):
    mixtral, mix = layout(tmp_path, "mixtral"), Mix({Partition.MLP: Mode.MXFP4})
    assert "only emulates mxfp4 in routed" in command_for_mix(mixtral, mix, QUARK, Deployment("gfx942")).warnings[0]
    assert not command_for_mix(mixtral, mix, COMPRESSED, Deployment("gfx950", "0.36")).warnings
    with pytest.raises(InputError, match=r"vLLM 0\.35 cannot run mxfp4 in routed experts from the compressed"):
        command_for_mix(mixtral, mix, COMPRESSED, Deployment("gfx950", "0.35"))
