"""XNNPACK's backend. Each method imports what it needs: ExecuTorch and PyTorch are slow to load."""

from pathlib import Path

from np_cli.models.session import Runtime, Session

PTE_FILE = "model.pte"


class ExecuTorch(Runtime):
    name = "executorch"
    needs_torch = True

    def open(self, path: Path, device: str) -> Session:
        from np_cli.targets.xnnpack.session import PteSession

        return PteSession(path)
