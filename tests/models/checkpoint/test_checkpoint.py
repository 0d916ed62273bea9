import json

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from safetensors.torch import load_file

from np_cli.errors import InputError
from np_cli.formats.format import Format, Granularity
from np_cli.formats.integers import WEIGHT_INTEGERS
from np_cli.formats.precision import Precision
from np_cli.models.checkpoint import reading
from np_cli.models.checkpoint.compressed import Compression, integer_layers
from np_cli.models.checkpoint.loader import dequantized_model
from np_cli.models.checkpoint.names import StoredRows, stored_rows, to_stored
from np_cli.models.checkpoint.reading import stored_tensors, weight_files
from np_cli.models.checkpoint.skeleton import empty_model
from np_cli.models.checkpoint.writing import ShardWriter, write_side_files
from tests.devices import DEVICES
from tests.tiny_language_models import FAMILIES, auto_class, random_tokens, save_tiny_model


@pytest.mark.parametrize("family", [*FAMILIES, "t5"])
def test_a_model_read_lazily_is_the_one_that_transformers_loads(tmp_path, family):
    save_tiny_model(tmp_path, family, shard_size="100KB")
    inputs = {"input_ids": random_tokens(2)} | ({"decoder_input_ids": random_tokens(2)} if family == "t5" else {})
    model = dequantized_model(tmp_path)
    expected = auto_class(family).from_pretrained(tmp_path)(**inputs).logits
    torch.testing.assert_close(model(**inputs).logits, expected, atol=1e-4, rtol=1e-4)
    stored = stored_tensors(tmp_path)
    again = to_stored(model, model.state_dict())
    assert all(torch.equal(tensor.read(), again[name]) for name, tensor in stored.items())


def test_experts_are_found_under_their_names_in_the_files(tmp_path):
    model = empty_model(save_tiny_model(tmp_path, "mixtral"))
    assert stored_rows(model, "model.layers.1.mlp.experts.gate_up_proj")[2:4] == [
        StoredRows("model.layers.1.block_sparse_moe.experts.1.w1", 1, slice(0, 128)),
        StoredRows("model.layers.1.block_sparse_moe.experts.1.w3", 1, slice(128, 256)),
    ]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("shard_bytes", "files"), [(10**6, 1), (40, 3)])
def test_safetensors_reads_what_is_written(tmp_path, monkeypatch, shard_bytes, files, device):
    monkeypatch.setattr(reading, "PIECE_BYTES", 7)
    tensors = {
        "odd": torch.arange(3, dtype=torch.int8),
        "scalar": torch.tensor(2.5),
        "turned": torch.randn(4, 6).bfloat16().T,
        "none": torch.empty(0, 2),
    }
    with ShardWriter(tmp_path, shard_bytes) as writer:
        for name, tensor in tensors.items():
            writer.add(name, tensor)
    assert len(weight_files(tmp_path)) == files
    theirs = {name: tensor for path in weight_files(tmp_path) for name, tensor in load_file(path).items()}
    torch.testing.assert_close(theirs, tensors, atol=0, rtol=0)
    for name, entry in stored_tensors(tmp_path).items():
        torch.testing.assert_close(entry.read(device), tensors[name].to(device), atol=0, rtol=0)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("columns", [64, 13])
def test_packing_is_that_of_compressed_tensors(bits, columns):
    values = torch.randint(-(1 << bits - 1), 1 << bits - 1, (50, columns), generator=torch.Generator().manual_seed(0))
    values = values.to(torch.int8)
    format = Format(WEIGHT_INTEGERS[bits], Granularity.CHANNEL)
    words = Compression(Precision(format), is_packed=True).tensors("layer", values, torch.ones(50))[
        "layer.weight_packed"
    ]
    assert torch.equal(words, pack_to_int32(values, bits))
    assert torch.equal(format.element.unpack(words.view(torch.uint8))[:, :columns], values)


def test_damaged_folders_are_named(tmp_path):
    source = save_tiny_model(tmp_path / "source", shard_size="100KB")
    write_side_files(source, tmp_path / "copy", {})
    assert {"chat_template.jinja", "generation_config.json", "tokenizer.json"} <= {
        path.name for path in (tmp_path / "copy").iterdir()
    }
    with pytest.raises(InputError, match=r"neither model\.safetensors"):
        stored_tensors(tmp_path / "copy")
    shard = weight_files(source)[1]
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(InputError, match=shard.name):
        stored_tensors(source)
    shard.unlink()
    with pytest.raises(InputError, match=shard.name):
        stored_tensors(source)


def test_every_file_that_a_model_needs_travels_with_it(tmp_path):
    source = save_tiny_model(tmp_path / "source")
    (source / "parts").mkdir()
    needed = {"bpe.codes": "", "modeling.py": "from .parts.norm import Norm", "parts/norm.py": ""}
    for name, text in (needed | {"genai_config.json": "{}"}).items():
        (source / name).write_text(text)
    config = json.loads((source / "config.json").read_text()) | {"auto_map": {"AutoModel": "modeling.Model"}}
    (source / "config.json").write_text(json.dumps(config))
    write_side_files(source, tmp_path / "copy", config)
    assert all((tmp_path / "copy" / name).exists() for name in needed)
    assert not (tmp_path / "copy" / "genai_config.json").exists()


def test_a_compressed_tensors_config_without_groups_has_no_integer_layers(tmp_path):
    path = save_tiny_model(tmp_path) / "config.json"
    only_sparse = {
        "quantization_config": {"quant_method": "compressed-tensors", "sparsity_config": {"format": "dense"}}
    }
    path.write_text(json.dumps(json.loads(path.read_text()) | only_sparse))
    assert integer_layers(tmp_path) == {}
