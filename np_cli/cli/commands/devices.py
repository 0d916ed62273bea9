"""np devices"""

from dataclasses import asdict

import typer

from np_cli.cli.options import FormatOption, OutputFormat
from np_cli.cli.output import show, show_json
from np_cli.cli.tables import show_table
from np_cli.machine.devices import cpu_threads, list_devices, passed_over_gpu, resolve_device
from np_cli.machine.instruction_set import this_instruction_set
from np_cli.report.tables import Table, show_bytes
from np_cli.runner.environment import library_versions
from np_cli.search.hardware import HARDWARE, Hardware
from np_cli.targets.table import TARGETS

app = typer.Typer()


@app.command()
def ls(format: FormatOption = OutputFormat.TABLE) -> None:
    """List this machine's CPU and GPUs, the targets that are installed, and the Roofline's GPUs."""
    devices, auto, versions = list_devices(), resolve_device("auto"), library_versions()
    targets = {
        target.name: versions[name]
        for target in TARGETS.values()
        for name in versions
        if name.startswith(target.package or target.library)
    }
    if format is OutputFormat.JSON:
        show_json(
            {
                "devices": [asdict(device) for device in devices],
                "auto": auto,
                "instruction_set": this_instruction_set(),
                "threads": cpu_threads(),
                "targets": [{"name": name, "version": version} for name, version in targets.items()],
                "hardware": [asdict(gpu) for gpu in HARDWARE.values()],
            }
        )
        return
    rows = [(device.name, device.description, show_bytes(device.memory_bytes)) for device in devices]
    show_table(Table("Devices", ("Name", "Description", "Memory"), rows))
    show_table(Table("Targets", ("Name", "Version"), list(targets.items())))
    columns: tuple[str, ...] = ("Name", "GPU", "TFLOPS: BF16", "FP8", "FP6", "FP4", "INT8")
    columns += ("Memory", "Links, one way", "Constants", "Modes")
    show_table(Table("The Roofline's hardware", columns, list(map(_hardware_row, HARDWARE.values()))))
    show(f"\n`auto` is {auto}. The CPU runs {cpu_threads()} threads, with {this_instruction_set()} integer kernels.")
    if note := passed_over_gpu("auto"):
        show(f"Note: {note}")


def _hardware_row(gpu: Hardware) -> tuple[str, ...]:
    rates = (gpu.bf16_tflops, gpu.fp8_tflops, gpu.fp6_tflops, gpu.fp4_tflops, gpu.int8_tops)
    return (
        gpu.name,
        gpu.description,
        *(f"{rate:g}" if rate else "" for rate in rates),
        f"{gpu.memory_gb:g} GB at {gpu.memory_tb_per_second:g} TB/s",
        f"{gpu.links} x {gpu.link_gb_per_second:g} GB/s",
        f"of {gpu.borrowed_from}" if gpu.borrowed_from else "fitted",
        ", ".join(gpu.modes),
    )
