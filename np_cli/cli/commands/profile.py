"""np profile"""

from typing import Annotated

import typer

from np_cli.cli.options import DeviceOption, FormatOption, ModelArgument, OutputFormat, Shapes, TaskOption, TrustCode
from np_cli.cli.output import show, show_json
from np_cli.cli.progress import ProgressDisplay
from np_cli.cli.tables import show_table
from np_cli.config.measures import ProfileDetail
from np_cli.measure.metrics import NEW_TOKENS, PROMPT_TOKENS
from np_cli.report.tables import EMULATED, profile_table
from np_cli.runner.one_off import one_off_builder, profile_model
from np_cli.workspace.arguments import asked_device, dataset_argument, flag_values, model_argument
from np_cli.workspace.layout import find_workspace


def command(
    model: ModelArgument,
    data: Annotated[str | None, typer.Option(help="Time a real sample of this, not a random input.")] = None,
    num_executions: Annotated[int | None, typer.Option(help="Timed runs; by default 30.")] = None,
    timeout: Annotated[float | None, typer.Option(help="The most seconds to spend; by default 60.")] = None,
    prompt_tokens: Annotated[
        int | None, typer.Option(help=f"Tokens that a language model reads; by default {PROMPT_TOKENS}.")
    ] = None,
    new_tokens: Annotated[int | None, typer.Option(help=f"Tokens that it generates; by default {NEW_TOKENS}.")] = None,
    shape: Shapes = None,
    task: TaskOption = None,
    gpu_device: DeviceOption = None,
    trust_code: TrustCode = False,
    format: FormatOption = OutputFormat.TABLE,
) -> None:
    workspace = find_workspace()
    detail = flag_values(
        ProfileDetail,
        num_executions=num_executions,
        timeout=timeout,
        prompt_tokens=prompt_tokens,
        new_tokens=new_tokens,
    )
    named = model_argument(model, task, shape)
    device = asked_device(gpu_device)
    samples = dataset_argument(data) if data else None
    with ProgressDisplay() as display, one_off_builder(workspace, display, trust_code=trust_code) as builder:
        result = profile_model(builder, named, samples, detail, device)
    if format is OutputFormat.JSON:
        show_json(result.model_dump(mode="json"))
        return
    show_table(profile_table([result]))
    shapes = ", ".join(f"{name} {'x'.join(map(str, shape))}" for name, shape in result.input_shapes.items())
    generating = f", generating {result.generated_tokens} tokens" * bool(result.generated_tokens)
    show(f"\nTimed on {'random inputs' if result.random_inputs else 'a sample'}: {shapes}{generating}")
    if result.emulated:
        show(f"Note: {EMULATED}")
