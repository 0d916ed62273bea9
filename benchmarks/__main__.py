"""Reruns the comparisons with other tools, and writes their tables in docs/benchmarks.md."""

import argparse
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import headlines

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"

# The scripts that call `harness.record`, with the options that each needs besides --work.
COMPARISONS = {
    "graph_optimize": (),
    "graph_quantize": ("data",),
    "graph_prune": ("data",),
    "optimize": ("data",),
    "costs": ("data",),
    "mixed_precision": ("data",),
    "ffn_accuracy": ("data",),
    "components": ("data",),
    "detector": ("data",),
    "xnnpack": ("data",),
    "llm_quantize": ("data", "peers"),
    "llm_schemes": ("data", "peers"),
    "llamacpp": ("data", "llamacpp", "peers"),
    "decode": ("data",),
    "refine": ("data",),
}


def measure(name: str, options: argparse.Namespace) -> bool:
    """A script's saved rows are replaced as a whole, and only if it ends well."""
    flags = [f"--{option}={getattr(options, option).absolute()}" for option in ("work", *COMPARISONS[name])]
    print(f"\n## {name}\n", flush=True)
    with TemporaryDirectory() as fresh:
        command = [sys.executable, "-m", f"benchmarks.{name}", *flags]
        done = subprocess.run(command, env=os.environ | {headlines.FOLDER_VARIABLE: fresh})
        if done.returncode or not Path(fresh, f"{name}.json").exists():
            return False
        headlines.results_folder().mkdir(parents=True, exist_ok=True)
        for rows in Path(fresh).glob("*.json"):
            shutil.copy(rows, headlines.results_folder())
    return True


def write_tables(page: Path) -> None:
    files = sorted(headlines.results_folder().glob("*.json"))
    page.write_text(headlines.with_tables(page.read_text(), files))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--data", type=Path, help="the folder that docs/benchmarks.md describes")
    parser.add_argument("--peers", type=Path, help="a Python that has llmcompressor and auto-round")
    parser.add_argument("--llamacpp", type=Path, help="has llama-quantize, llama-imatrix and convert_hf_to_gguf.py")
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"), help="keeps the models that are built")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--only", nargs="+", choices=COMPARISONS, help="the others keep their saved rows")
    which.add_argument("--table", action="store_true", help="measure nothing, and write the tables from the saved rows")
    options = parser.parse_args(arguments)
    names = [] if options.table else options.only or list(COMPARISONS)
    for name in names:
        for option in COMPARISONS[name]:
            if not ((path := getattr(options, option)) and path.exists()):
                parser.error(f"{name} needs --{option}, with a path that exists")
    failed = [name for name in names if not measure(name, options)]
    write_tables(PAGE)
    print(f"Wrote the tables in {PAGE}.")
    if failed:
        sys.exit(f"These failed or recorded nothing, and keep their earlier rows: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
