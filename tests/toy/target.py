"""A target that np does not know. `np validate` reads this file, so what needs torch is imported late."""

from np_cli.formats.precision import Precision
from np_cli.quantize.llm.settings import CheckpointSupport
from np_cli.quantize.llm.writer import CheckpointWriter
from np_cli.targets.target import Target
from tests.toy.format import TOY3

PRECISION = Precision(TOY3, name="TOY3")
CHECKPOINTS = CheckpointSupport(
    "Toy", writer=f"{__name__}:ToyWriter", schemes=(PRECISION,), file="toy.txt", opener=f"{__name__}:open_toy"
)
TOY = Target("toy", "Toy", library="tests.toy", usual_steps="aq", checkpoints=CHECKPOINTS)


class ToyWriter(CheckpointWriter):
    def layer_tensors(self, layer, levels, scales, input_scale):
        name = layer.stored.name
        return {f"{name}.weight_packed": PRECISION.weights.element.pack(levels), f"{name}.weight_scale": scales}

    def write(self, folder, blocks):
        (folder / CHECKPOINTS.file).write_text(PRECISION.name)
        return super().write(folder, blocks)

    @staticmethod
    def read_layers(folder):
        from np_cli.models.checkpoint.quantized import EncodedLayer
        from np_cli.models.checkpoint.reading import stored_tensors

        stored = stored_tensors(folder)
        names = (key.removesuffix(".weight_packed") for key in stored if key.endswith(".weight_packed"))
        return {name: EncodedLayer(name, PRECISION, stored) for name in names}


def open_toy(model):
    from np_cli.models.checkpoint.loader import dequantized_model

    return model.in_transformers(dequantized_model(model.folder, ToyWriter.read_layers(model.folder)))
