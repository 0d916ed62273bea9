"""Small models for tests: ONNX graphs from text, and Hugging Face folders with random weights."""

from dataclasses import replace

import numpy as np
import onnx

from np_cli.measure.evaluate import ModelPair
from np_cli.models.prepare import prepare_model
from np_cli.models.session import ModelFile
from np_cli.models.source import ModelSource
from np_cli.optimize.conversion import OptimizingConversion
from np_cli.targets.onnxruntime.backend import OnnxRuntime

WORDS = "the a film is was good bad very not and fox dog paris anna in lives quick brown ##s ##ly . , ! ? \" '"
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS.split()]


def write_graph(path, text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    return path


def write_linear(path, weight, batch="N"):
    rows, columns = weight.shape
    text = f"g (float[{batch},{rows}] x) => (float[{batch},{columns}] y) {{ y = MatMul(x, w) }}"
    return write_graph(path, text, w=np.asarray(weight, np.float32))


def prepare_folder(source, folder, handlers=(), **options):
    return prepare_model(source, folder, OptimizingConversion(handlers, folder), **options)


def prepared(path, **description):
    """The model folder for a model file or folder."""
    folder = path.parent / f"{path.stem}-prepared"
    prepare_folder(replace(ModelSource(str(path)), **description), folder)
    return folder


def write_tokenizer(folder, **settings):
    from transformers import BertTokenizer

    tokenizer = BertTokenizer(vocab={word: number for number, word in enumerate(VOCABULARY)}, **settings)
    tokenizer.save_pretrained(folder)
    return tokenizer


def write_bert(folder, head="ForSequenceClassification", labels=("negative", "positive")):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=len(VOCABULARY),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=24,
        initializer_range=0.5,
        id2label=dict(enumerate(labels)),
    )
    model = getattr(transformers, f"Bert{head}")(config).eval()
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return model


def write_resnet(folder, labels=("cat", "dog", "red fox, Vulpes vulpes")):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[8], depths=[1], layer_type="basic", id2label=dict(enumerate(labels))
    )
    model = transformers.ResNetForImageClassification(config).eval()
    model.save_pretrained(folder)
    transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32}).save_pretrained(folder)
    return model


def write_image(path, size=(40, 30), mode="RGB", seed=0, **options):
    from PIL import Image

    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).convert(mode).save(path, **options)
    return path


_RUNTIME = OnnxRuntime()  # one for all, as in the table of targets


def onnx_pair(source, target, metrics):
    return ModelPair(ModelFile(source, _RUNTIME), ModelFile(target, _RUNTIME), metrics)
