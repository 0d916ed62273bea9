"""A checkpoint's model without its weights: config.json is all that it reads."""

from pathlib import Path

import torch
import transformers

from np_cli.models.loading import loading

_AUTO_CLASSES = (
    "AutoModelForSpeechSeq2Seq",
    "AutoModelForSeq2SeqLM",
    "AutoModelForImageTextToText",
    "AutoModelForCausalLM",
)


def empty_model(folder: Path, *, trust_code: bool = False) -> transformers.PreTrainedModel:
    """The model in float32, with its parameters on the meta device and plain, unquantized layers.

    Buffers that no checkpoint holds, such as rotary frequencies, are real. Experts run one `linear` at a time.
    """
    with loading("the model", folder):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_code)
        if hasattr(config, "quantization_config"):
            del config.quantization_config
        with torch.device("meta"):
            model = auto_class(config).from_config(
                config, dtype=torch.float32, trust_remote_code=trust_code, experts_implementation="eager"
            )
        _compute_buffers(model)
    return model.eval().requires_grad_(False)


def auto_class(config: transformers.PreTrainedConfig) -> type[transformers.AutoModel]:
    """The auto class that builds the saved architecture, so that a vision tower or an encoder is not dropped."""
    classes = [getattr(transformers, name) for name in _AUTO_CLASSES]
    fitting = [auto for auto in classes if type(config) in auto._model_mapping]
    for auto in fitting:
        if auto._model_mapping[type(config)].__name__ in (config.architectures or ()):
            return auto
    return fitting[0] if fitting and config.is_encoder_decoder else transformers.AutoModelForCausalLM


def _compute_buffers(module: torch.nn.Module, owner: transformers.PreTrainedModel | None = None) -> None:
    """Fills the buffers that no checkpoint holds, with the nearest model's initializer, as `from_pretrained` does."""
    owner = module if isinstance(module, transformers.PreTrainedModel) else owner
    for child in module.children():
        _compute_buffers(child, owner)
    computed = [name for name in module._non_persistent_buffers_set if module._buffers.get(name) is not None]
    for name in computed:
        module._buffers[name] = torch.zeros_like(module._buffers[name], device="cpu")
    if computed and owner is not None:
        owner._init_weights(module)
