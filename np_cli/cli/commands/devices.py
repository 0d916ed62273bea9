"""np devices"""

from dataclasses import asdict

import typer

from np_cli.cli.options import Format, FormatOption
from np_cli.cli.output import show, show_json
from np_cli.cli.tables import show_table
from np_cli.config.project import TARGETS
from np_cli.report.tables import Table, show_bytes
from np_cli.runner.environment import library_versions
from np_cli.runtimes.devices import cpu_threads, list_devices, passed_over_gpu, resolve_device
from np_cli.runtimes.instruction_set import this_instruction_set

app = typer.Typer()


@app.command()
def ls(format: FormatOption = Format.TABLE) -> None:
    """List this machine's CPU and GPUs, and the targets that are installed."""
    devices, auto, versions = list_devices(), resolve_device("auto"), library_versions()
    targets = {target: versions[name] for target in TARGETS.choices for name in versions if name.startswith(target)}
    if format is Format.JSON:
        show_json(
            {
                "devices": [asdict(device) for device in devices],
                "auto": auto,
                "instruction_set": this_instruction_set(),
                "threads": cpu_threads(),
                "targets": [{"name": name, "version": version} for name, version in targets.items()],
            }
        )
        return
    rows = [(device.name, device.description, show_bytes(device.memory_bytes)) for device in devices]
    show_table(Table("Devices", ("Name", "Description", "Memory"), rows))
    show_table(Table("Targets", ("Name", "Version"), list(targets.items())))
    show(f"\n`auto` is {auto}. The CPU runs {cpu_threads()} threads, with {this_instruction_set()} integer kernels.")
    if note := passed_over_gpu("auto"):
        show(f"Note: {note}")
