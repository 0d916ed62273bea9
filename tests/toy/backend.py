"""The part of the toy target that is loaded late: how its checkpoints are written and opened."""

from np_cli.models.checkpoint.quantized import EncodedLayer, dequantized_model
from np_cli.models.checkpoint.reading import stored_tensors
from np_cli.quantize.llm.writer import CheckpointWriter
from tests.toy.target import CHECKPOINTS, PRECISION


class ToyWriter(CheckpointWriter):
    def layer_tensors(self, layer, levels, scales, input_scale):
        name = layer.stored.name
        return {f"{name}.weight_packed": PRECISION.weights.element.pack(levels), f"{name}.weight_scale": scales}

    def write(self, folder, entries):
        (folder / CHECKPOINTS.file).write_text(PRECISION.name)
        return super().write(folder, entries)

    @staticmethod
    def read_layers(folder):
        stored = stored_tensors(folder)
        names = (key.removesuffix(".weight_packed") for key in stored if key.endswith(".weight_packed"))
        return {name: EncodedLayer(name, PRECISION, stored) for name in names}


def open_toy(model):
    return model.in_transformers(dequantized_model(model.folder, ToyWriter.read_layers(model.folder)))
