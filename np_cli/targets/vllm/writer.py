"""Checkpoints for vLLM. It silently miscomputes some mixes of precisions, so they are refused here."""

from importlib.metadata import version
from itertools import product
from typing import Any

from np_cli.errors import SettingError
from np_cli.formats.format import Granularity
from np_cli.formats.integers import Integer
from np_cli.formats.precision import Precision
from np_cli.models.checkpoint.compressed import Compression
from np_cli.models.checkpoint.fusions import fused_layers
from np_cli.quantize.llm.compressed import CompressedWriter, misread_experts
from np_cli.quantize.llm.gpt2 import check_convertible
from np_cli.quantize.llm.layers import LinearLayer
from np_cli.quantize.llm.plan import LayerPlan
from np_cli.quantize.llm.source import Source
from np_cli.search.hardware import HARDWARE
from np_cli.search.kernels import ExportFormat, LayerKind, Server, Support, minor_version, scheme_of
from np_cli.search.modes import PRECISIONS, Mode
from np_cli.targets.vllm.kernels import KERNELS
from np_cli.targets.vllm.serving import Use
from np_cli.targets.vllm.target import CHECKPOINTS, VLLM


class VllmWriter(CompressedWriter):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        _add_caveats(self)

    @classmethod
    def check(cls, plan: LayerPlan, tensor_parallel: int) -> None:
        check_convertible(plan)
        _check_servable(plan, tensor_parallel)

    def adapt_layout(self) -> None:
        """vLLM reads the usual layout, even where transformers cannot."""
        layers = self.source.plan.layers if self.compressions else []
        experts = {self.compressions.get(layer.name) for layer in layers if layer.is_expert}
        is_unpacked = not all(each and (each.is_packed or not each.packs_either_way) for each in experts)
        has_zero_points = any(each.precision.weights.has_zero_point for each in self.compressions.values())
        if len(experts) > 1 or is_unpacked or misread_experts(self.source.plan):
            unreadable = "its routed experts"
        elif self.initializer_reads_weights():
            unreadable = "its packed layers"
        elif has_zero_points and version("compressed-tensors").startswith("0.20."):  # as vLLM 0.36 pins it
            unreadable = "its zero points with this compressed-tensors"
        else:
            return
        self.loads_in_transformers = False
        self.warnings.append(f"The checkpoint is laid out for vLLM, and transformers cannot read {unreadable}.")


class GuardedWriter(CompressedWriter):
    """Lays a checkpoint out for transformers. If vLLM would misread it, config.json makes vLLM refuse it."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._objection = self._why_misread()
        if self._objection:
            refusal = "Not for vLLM, which will refuse to load it: that needs `target: vllm`."
            self.highlights.append(f"{refusal} {self._objection}")
        else:
            _add_caveats(self)

    @classmethod
    def check(cls, plan: LayerPlan, tensor_parallel: int) -> None:
        super().check(plan, tensor_parallel)
        if tensor_parallel > 1:  # only vLLM shares a model between GPUs
            _check_servable(plan, tensor_parallel)

    def config(self, config: dict[str, Any]) -> dict[str, Any]:
        config = super().config(config)
        if self._objection:
            # The format allows a group that names no layer and has no `weights`, and vLLM stops on it as it starts.
            group = {"targets": [f"vLLM would compute this checkpoint wrongly. {self._objection}"], "weights": None}
            config["quantization_config"]["config_groups"]["not_for_vllm"] = group
        return config

    def _why_misread(self) -> str | None:
        plan = self.source.plan
        try:
            _check_servable(plan, 1)
        except SettingError as error:
            return error.problem
        # vLLM passes over tensors that it does not expect, and leaves the layers that they were for uninitialized.
        for layer in plan.layers if self.compressions else ():
            precision = plan.assignment.precisions[layer.name]
            is_stacked = layer.is_expert and not precision  # float experts, beside integer layers
            if is_stacked or (precision and self.compressions[layer.name] != Compression.usual(precision)):
                return f"`{layer.name}` is laid out for transformers, and vLLM expects other tensors."
        return None


def _uses(plan: LayerPlan) -> list[Use]:
    layers = plan.quantized.values()
    uses: list[Use] = [(each, LayerKind.EXPERTS if layer.is_expert else LayerKind.DENSE) for layer, each in layers]
    return list(dict.fromkeys(uses + [(PRECISIONS[Mode.FP8], LayerKind.CACHE)] * bool(plan.kv_cache)))


def _servers() -> dict[str, Server]:
    """The installed vLLM, or else the newest, on each GPU."""
    minor = minor_version(installed) if (installed := VLLM.installed_version) else KERNELS.newest
    format = ExportFormat.COMPRESSED_TENSORS
    return {name: Server(KERNELS, minor, gpu.architecture, format) for name, gpu in HARDWARE.items()}


def _add_caveats(writer: CompressedWriter) -> None:
    """Says where vLLM has no kernel for the checkpoint, and warns where it would compute something else."""
    gpus: dict[tuple[str, bool], dict[str, None]] = {}
    for (name, server), use in product(_servers().items(), _uses(writer.source.plan)):
        rule = server.rule(*use)
        if rule.support is not Support.KERNEL:
            gpus.setdefault((server.describe(*use), rule.support is Support.MISREAD), {})[name] = None
        elif needs := " ".join((*rule.environment, *rule.flags)):
            gpus.setdefault((f"vLLM needs `{needs}` for {scheme_of(use[0])} in {use[1]}", True), {})[name] = None
    for (text, is_warning), names in gpus.items():
        where = "every GPU" if len(names) == len(HARDWARE) else ", ".join(names)
        (writer.warnings if is_warning else writer.highlights).append(f"On {where}, {text}.")


def _check_servable(plan: LayerPlan, tensor_parallel: int) -> None:
    plan.check_fusions(CHECKPOINTS)
    fusions = fused_layers([layer.stored.name for layer in plan.layers], CHECKPOINTS.fusions)
    fused = {name for names in fusions for name in names}
    followed = {name for names in fusions for name in names[:-1]}
    hidden_size = plan.model.config.get_text_config().hidden_size
    servers = _servers().values()
    for use in _uses(plan):
        if not any(server.rule(*use).support.serves for server in servers):
            problem = f"vLLM cannot run {use[1]} as {use[0] and use[0].label}."
            raise SettingError(
                problem, "Use W4-A16, W8-A16, W8-A8_dynamic by channel, or a float scheme.", key=("scheme",)
            )
    for layer, precision in plan.quantized.values():
        _check_activations(precision)
        # A layer that writes the residual stream is split by its inputs.
        if layer.shape[0] == hidden_size and layer.stored.name not in fused:
            _check_shards(layer, precision, tensor_parallel)
        elif precision.weights.granularity is Granularity.BLOCK and (
            layer.stored.name in followed or (tensor_parallel > 1 and layer.stored.name in fused)
        ):
            _check_blocks(layer, precision, tensor_parallel)


def _check_activations(precision: Precision) -> None:
    weight, activation = precision.weights, precision.activations
    if activation is None or not isinstance(weight.element, Integer):
        return
    if not precision.is_static and activation.granularity is Granularity.TENSOR:
        problem = "vLLM finds dynamic activation ranges for each token, never for a whole tensor."
        raise SettingError(problem, "Use `granularity: TOKEN`.", key=("activation", "granularity"))
    if precision.is_static and weight.group_size:
        problem = "vLLM has no kernel for static activations with weights in groups."
        raise SettingError(problem, "Use `granularity: CHANNEL`.", key=("weight", "granularity"))
    if weight.signed_scales and weight.group_size:
        problem = "vLLM's Marlin kernel reads group scales as unsigned when activations are integers."
        raise SettingError(problem, "Use `signed_scales: false`.", key=("weight", "signed_scales"))


def _check_shards(layer: LinearLayer, precision: Precision, tensor_parallel: int) -> None:
    inputs, size = layer.shape[1], precision.weights.group_size
    if size and inputs % (size * tensor_parallel):
        problem = (
            f"On {tensor_parallel} GPUs each holds {inputs / tensor_parallel:g} of the inputs of `{layer.name}`, "
            f"which groups of {size} do not divide."
        )
        if not isinstance(precision.weights.element, Integer):
            raise SettingError(problem, "Use FP8_DYNAMIC, or fewer GPUs.", key=("scheme",))
        fix = "Use a smaller `group_size`, `granularity: CHANNEL`, or fewer GPUs."
        raise SettingError(problem, fix, key=("weight", "group_size"))


def _check_blocks(layer: LinearLayer, precision: Precision, tensor_parallel: int) -> None:
    """No block may span two fused layers. A layer with few heads is repeated on several GPUs, and not split further."""
    outputs, size = layer.shape[0], precision.weights.row_multiple
    if outputs % size or (outputs >= size * tensor_parallel and outputs % (size * tensor_parallel)):
        shares = f" on each of {tensor_parallel} GPUs" if tensor_parallel > 1 else ""
        problem = f"vLLM joins `{layer.name}` to other layers, so blocks of {size} must divide its outputs{shares}."
        raise SettingError(problem, "Use FP8_DYNAMIC.", key=("scheme",))
