import numpy as np
import pytest
import torch
import transformers

from np_cli.errors import InputError, StepError
from np_cli.formats.format import Format, Granularity
from np_cli.formats.integer_arrays import IntegerWeight
from np_cli.formats.integers import INT8
from np_cli.formats.schemes import ActivationMode
from np_cli.models.checkpoint.loader import dequantized_model
from np_cli.models.onnx import files
from np_cli.models.onnx.modules import label_modules, parts
from np_cli.targets.onnxruntime.decoder.session import DecoderSession
from np_cli.targets.onnxruntime.decoder.tracing import operators as table
from np_cli.targets.onnxruntime.integers import CheckpointLayer, IntegerLinear, store_integers
from tests.quantize.graph.harness import run, write_model
from tests.targets.onnxruntime.decoder.harness import (
    TOKENS,
    exported,
    integers,
    module_ids,
    operators,
    relative_error,
    round_checkpoint,
    size,
    transformers_logits,
)
from tests.tiny_language_models import FAMILIES, save_tiny_model, tiny_tokenizer

GROUP, CHANNEL, TENSOR = Granularity.GROUP, Granularity.CHANNEL, Granularity.TENSOR
DYNAMIC = ActivationMode.DYNAMIC, Granularity.TOKEN
STATIC = ActivationMode.STATIC, Granularity.TENSOR
SIZES = {"vocab_size": 260, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0}
GATED = SIZES | {"intermediate_size": 128, "num_key_value_heads": 2, "max_position_embeddings": 256}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


def other_family(folder, family, **config):
    torch.manual_seed(0)
    settings = transformers.AutoConfig.for_model(family, initializer_range=0.1, **config)
    transformers.AutoModelForCausalLM.from_config(settings).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def assert_follows_transformers(checkpoint, graph):
    expected, session = transformers_logits(checkpoint), DecoderSession(graph)
    assert relative_error(session.logits(TOKENS), expected) < 1e-4
    cache = session.start(TOKENS.shape[1])
    pieces = [cache.feed(piece, piece.shape[1]) for piece in np.split(TOKENS[:1], [5, 6, 7, 30, 31], axis=1)]
    assert relative_error(np.concatenate(pieces, axis=1), expected[:1]) < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_fused_and_follows_transformers(tmp_path, family):
    checkpoint = save_tiny_model(tmp_path / family, family)
    graph, result = exported(checkpoint)
    assert_follows_transformers(checkpoint, graph)
    found = operators(graph)
    assert found["GroupQueryAttention"] == 2
    assert result.fused_rotary_layers == (0 if family == "gpt2" else 2)
    assert not found.keys() & {"ReduceMean", "Cos"}
    assert result.check.kld < 1e-6


@pytest.mark.parametrize(
    ("family", "config", "fused_rotary"),
    [
        ("llama", GATED | {"max_position_embeddings": 512, "rope_parameters": YARN}, 2),
        ("llama", GATED | {"head_dim": 4}, 0),  # narrower than the kernel takes
        ("gemma2", GATED | {"head_dim": 16, "sliding_window": 9, "attn_logit_softcapping": 1.0}, 2),
        ("glm4", GATED | {"head_dim": 32}, 2),  # half of each head, in neighbouring pairs
        ("gpt_neox", SIZES | {"intermediate_size": 128}, 0),  # q, k and v interleaved, and a parallel residual
        ("gpt_oss", GATED | {"head_dim": 16, "num_local_experts": 4, "sliding_window": 9}, 2),  # sinks, expert biases
        ("opt", SIZES | {"ffn_dim": 128}, 0),
    ],
)
def test_structure_is_found_from_the_model(tmp_path, family, config, fused_rotary):
    checkpoint = other_family(tmp_path / family, family, **config)
    graph, result = exported(checkpoint)
    assert_follows_transformers(checkpoint, graph)
    assert result.fused_rotary_layers == fused_rotary


def test_long_rope_changes_its_angles_where_the_model_does(tmp_path):
    factors = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [1.0 + at for at in range(8)]}
    checkpoint = save_tiny_model(tmp_path / "phi", "phi3", original_max_position_embeddings=32, rope_parameters=factors)
    session = DecoderSession(exported(checkpoint)[0])
    for tokens in (TOKENS[:, :32], TOKENS[:, :33]):
        assert relative_error(session.logits(tokens), transformers_logits(checkpoint, tokens)) < 1e-4
    with pytest.raises(StepError, match="read all of it again"):
        session.decode([TOKENS[:, :32], TOKENS[:, 32:33]])
    text = np.array([[*TOKENS[0, :30], *session.greedy(TOKENS[0, :30].tolist(), 6)]])
    assert text[0, 30:].tolist() == [
        transformers_logits(checkpoint, text[:, :end])[0, -1].argmax() for end in range(30, 36)
    ]


@pytest.mark.parametrize(
    ("family", "config", "reason"),
    [
        ("mamba", SIZES, "has no attention"),
        ("bloom", SIZES, "attention interface"),
        ("llama", GATED | {"is_causal": False}, "neither causal nor a sliding window"),
    ],
)
def test_what_has_no_kv_cache_is_refused_with_the_reason(tmp_path, family, config, reason):
    with pytest.raises(InputError, match=reason):
        exported(other_family(tmp_path / family, family, **config))


@pytest.mark.parametrize("memory", [2**40, 300_000], ids=["whole", "a block at a time"])
def test_a_wrong_graph_is_refused(tmp_path, monkeypatch, memory):
    monkeypatch.setattr("np_cli.models.onnx.blocks.available_memory", lambda: memory)
    monkeypatch.setitem(table.OPERATORS, "silu", lambda w, result, x: w.op("Gelu", x))
    with pytest.raises(InputError, match="logits differ"):
        exported(save_tiny_model(tmp_path / "llama"))


def test_a_tied_weight_is_saved_once_and_large_weights_go_beside_the_graph(tmp_path, monkeypatch):
    checkpoint = save_tiny_model(tmp_path / "llama", vocab_size=4096)
    monkeypatch.setattr(files, "EXTERNAL_DATA_THRESHOLD", 1)
    graph, _ = exported(checkpoint)
    assert size(graph) < 50_000
    assert (graph / "model.onnx.data").stat().st_size < 1.1 * (checkpoint / "model.safetensors").stat().st_size


@pytest.mark.parametrize(
    ("format", "kernel", "tolerance"),
    [
        (integers(4, GROUP, 32), "MatMulNBits", 1e-4),
        (integers(4, CHANNEL), "MatMulNBits", 1e-4),
        (integers(4, GROUP, 64, *DYNAMIC), "MatMulNBits", 0.05),
        (integers(8, GROUP, 32), "MatMul", 1e-4),
        (integers(8, TENSOR, None, *DYNAMIC), "MatMulNBits", 0.05),
        (integers(8, CHANNEL, None, *STATIC), "MatMulIntegerToFloat", 0.02),
    ],
    ids=lambda each: str(getattr(each, "scheme", each)),
)
def test_a_quantized_checkpoint_computes_what_compressed_tensors_does(tmp_path, format, kernel, tolerance):
    checkpoint = save_tiny_model(tmp_path / "qwen", "qwen2")
    round_checkpoint(checkpoint, lambda name: format)
    graph, result = exported(checkpoint)
    assert relative_error(DecoderSession(graph).logits(TOKENS), transformers_logits(checkpoint)) < tolerance
    assert operators(graph)[kernel] == 8 + (kernel == "MatMul")
    assert result.quantized_modules == {format.scheme: 14}
    rounded = result.check_with_integer_activations
    assert rounded is None if format.activations is None else rounded.error > 1e-3


@pytest.mark.parametrize("activations", [STATIC, DYNAMIC], ids=["static", "dynamic"])
def test_a_checkpoints_full_range_integers_do_not_overflow_x86_without_vnni(tmp_path, activations):
    """The largest inputs meet the largest weights, all of one sign."""
    text = "g (float[N, T, 128] x) => (float[N, T, 32] y) { y = MatMul(x, w) }"
    model = files.load_graph(write_model(tmp_path, text, w=np.ones((128, 32), "f")))
    label_modules(model)
    format = Format(INT8, CHANNEL)
    weight = IntegerWeight(np.full((32, 128), 127, np.int8), np.full((32, 1), 1 / 127, "f"), format)
    layer = IntegerLinear(weight, activations[0], np.float32(1 / 127) if activations is STATIC else None)
    assert store_integers(model, {"y": CheckpointLayer(None, lambda: layer)}) == ["y"]
    files.save_graph(model, tmp_path / "integers.onnx")
    for tokens in (1, 9):
        np.testing.assert_allclose(run(tmp_path / "integers.onnx", {"x": np.ones((1, tokens, 128), "f")})[0], 128, 1e-3)


def test_the_graph_holds_the_very_integers_under_the_same_ids(tmp_path):
    checkpoint = save_tiny_model(tmp_path / "mixed", "mixtral")
    float_ids = module_ids(exported(save_tiny_model(tmp_path / "float", "mixtral"))[0])
    formats = {"k_proj": integers(8, GROUP, 32, *DYNAMIC), "o_proj": None}
    layers = round_checkpoint(checkpoint, lambda name: formats.get(name[-6:], integers(4, GROUP, 32, *DYNAMIC)))
    graph, _ = exported(checkpoint)
    assert module_ids(graph) == float_ids
    assert {"lm_head", "model.embed_tokens", "model.layers.1.input_layernorm", *layers} <= float_ids.keys()

    found = {}
    for node in files.load_graph(graph / "model.onnx").graph:
        if node.op_type == "MatMulNBits":
            blocks, bits = node.inputs[1].const_value.numpy().astype(np.int16), node.attributes.get_int("bits")
            values = (np.stack([blocks & 15, blocks >> 4], -1) - 8 if bits == 4 else blocks - 128).reshape(
                len(blocks), -1
            )
            scales = node.inputs[2].producer().inputs[0].const_value.numpy().astype(np.float32)
            names = [part.members[0].name for part in parts(node)] or [node.name.partition("/")[0]]
            ends = np.cumsum([part.width for part in parts(node)])[:-1].astype(int)
            found |= dict(zip(names, zip(np.split(values, ends), np.split(scales, ends), strict=True), strict=True))
    assert found.keys() == layers.keys()
    for name, (values, scales) in found.items():
        assert np.array_equal(values, layers[name][0]) and np.array_equal(scales, layers[name][1])
    expected = dequantized_model(checkpoint)(torch.from_numpy(TOKENS)).logits.numpy()
    assert np.median(np.abs(DecoderSession(graph).logits(TOKENS) - expected)) < 0.05 * expected.std()
