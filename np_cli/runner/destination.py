"""The folder that receives an export or a mix: what in it may be replaced, and what a loader would misread."""

import json
import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from np_cli.data.side_files import CONFIG_FILE, read_settings
from np_cli.errors import InputError
from np_cli.models.onnx.external_data import readers_of
from np_cli.models.weight_files import ADAPTER_CONFIG_FILE, INDEX_FILE, SINGLE_FILE
from np_cli.runner.manifest import MANIFEST_FILE, exported_hashes, write_manifest
from np_cli.search.mix import MIX_FILE, WEIGHTS_FILE, read_mix
from np_cli.search.record import RECORD_FILE, recorded_format
from np_cli.workspace.digests import file_digest
from np_cli.workspace.layout import find_workspace
from np_cli.writing import Staging, check_folder, check_places, clash_error, differs


@dataclass(frozen=True)
class Destination:
    folder: Path
    force: bool
    flag: str  # that names the folder

    def check(self, model_folders: Iterable[Path]) -> None:
        folder, elsewhere = self.folder.resolve(), f"Choose another `{self.flag}`."
        if folder in {each.resolve() for each in model_folders}:
            raise InputError("This is the model's own folder.", elsewhere, str(self.folder))
        if (workspace := find_workspace(folder)) and folder.is_relative_to(workspace.state):
            raise InputError("This folder is inside np's store.", elsewhere, str(self.folder))
        check_folder(self.folder)

    def check_files(self, files: Mapping[str, Path]) -> None:
        """Refuses early if these files of an export would replace something unasked."""
        check_places(self.folder, [*files, MANIFEST_FILE])
        if self.force:
            return
        others = [name for name, file in files.items() if differs(file, self.folder / name)]
        if os.path.lexists(self.folder / MANIFEST_FILE) and exported_hashes(self.folder) is None:
            others.append(MANIFEST_FILE)
        self.refuse_clashes(others)

    def check_for_mix(self, mix: Path | None) -> None:
        """Refuses early if a mix would replace another mix's files. `mix` is None before a search."""
        present = [
            name for name in (MIX_FILE, RECORD_FILE, WEIGHTS_FILE, CONFIG_FILE, SINGLE_FILE) if self._holds(name)
        ]
        if not (mix and self._holds(MIX_FILE) and not differs(mix, self.folder / MIX_FILE)):
            if CONFIG_FILE in present and not self.force:
                raise InputError("The folder holds another model's files.", self._replace_fix, str(self.folder))
            self.refuse_clashes([name for name in present if name != CONFIG_FILE])
        check_places(self.folder, present)

    def refuse_clashes(self, names: Collection[str]) -> None:
        if names and not self.force:
            raise clash_error(self.folder, names, self._replace_fix)

    def refuse_adapter(self) -> None:
        if ADAPTER_CONFIG_FILE not in (exported_hashes(self.folder) or ()):
            self._refuse_foreign_files([ADAPTER_CONFIG_FILE])

    def take_mix(self, staged: Staging) -> None:
        """Puts a mix in place, and removes the export of another mix, which the new one would seem to describe."""
        is_other = MIX_FILE in staged.clashes()
        outdated = [*self._earlier_export(), MANIFEST_FILE] if is_other and exported_hashes(self.folder) else []
        outdated += filter(self._is_inside, [WEIGHTS_FILE])
        self._take(staged, [name for name in outdated if name not in staged.names()], ())

    def take_export(
        self, staged: Staging, description: Mapping[str, object], hashes: Mapping[str, str], rewritten: Collection[str]
    ) -> list[str]:
        """Adds the manifest, and returns the files. `rewritten` are files here that the export was made from."""
        is_checkpoint = SINGLE_FILE in hashes or INDEX_FILE in hashes
        earlier = self._earlier_export() or (self._unlisted_search_export() if is_checkpoint else [])
        outdated = [name for name in earlier if name not in hashes]
        outdated += filter(self._is_inside, [WEIGHTS_FILE] * (MIX_FILE in hashes))  # the export now holds them
        if is_checkpoint:
            entries = (ADAPTER_CONFIG_FILE, SINGLE_FILE, INDEX_FILE)
            others = {file.name for file in self.folder.glob("*.safetensors")} - {*hashes, *outdated}
            if others and INDEX_FILE not in hashes and (INDEX_FILE in outdated or not self._holds(INDEX_FILE)):
                hashes = {**hashes, INDEX_FILE: file_digest(_write_index(staged.new))}
                outdated = [name for name in outdated if name != INDEX_FILE]
            self._refuse_foreign_files([name for name in entries if name not in (*hashes, *outdated)])
        write_manifest(staged.new, description, hashes)
        self._take(staged, outdated, rewritten)
        return [*hashes, MANIFEST_FILE]

    @property
    def _replace_fix(self) -> str:
        return f"Choose another `{self.flag}`, or replace them with `--force`."

    def _holds(self, name: str) -> bool:
        return os.path.lexists(self.folder / name)

    def _take(self, staged: Staging, outdated: Collection[str], rewritten: Collection[str]) -> None:
        clashes = staged.clashes()
        self.refuse_clashes([name for name in (*clashes, *outdated) if name not in rewritten])
        readers = readers_of(self.folder, but=[*staged.names(), *outdated]) if clashes or outdated else {}
        for name in clashes:
            if reader := readers.get(self.folder.resolve() / name):
                problem = f"{name} holds the weights of {reader.name}, which is no part of this export."
                raise InputError(problem, f"Move both away, or choose another `{self.flag}`.", str(self.folder))
        unread = [name for name in outdated if self.folder.resolve() / name not in readers]
        staged.put_in_place(replace=clashes, remove=unread, last=CONFIG_FILE, fix=self._replace_fix)

    def _earlier_export(self) -> list[str]:
        """The files that np's manifest lists, unless the user has edited them or put links in their place."""
        listed = exported_hashes(self.folder) or {}
        return [name for name in filter(self._is_inside, listed) if file_digest(self.folder / name) == listed[name]]

    def _unlisted_search_export(self) -> list[str]:
        """The weights of an export by np 0.1's `np search`, which wrote its mix beside them and no manifest."""
        with suppress(InputError, LookupError, TypeError, AttributeError):
            read_mix(self.folder / MIX_FILE)
            method = read_settings(self.folder / CONFIG_FILE)["quantization_config"]["quant_method"]
            if method == recorded_format(self.folder) and not self._holds(MANIFEST_FILE):
                shards = read_settings(self.folder / INDEX_FILE).get("weight_map", {}).values()
                return list(filter(self._is_inside, {INDEX_FILE, *shards} if shards else {SINGLE_FILE}))
        return []

    def _is_inside(self, name: str) -> bool:
        path = self.folder.resolve() / name
        return path.is_file() and path.resolve() == path and not Path(name).is_absolute()

    def _refuse_foreign_files(self, names: Iterable[str]) -> None:
        if name := next(filter(self._holds, names), None):
            problem = f"The folder holds {name}, which np did not write, and which a loader would read with the export."
            raise InputError(problem, f"Move it away, or choose another `{self.flag}`.", str(self.folder))


def _write_index(folder: Path) -> Path:
    """Writes an index, since without one vLLM loads every .safetensors file of a folder, the user's too."""
    from safetensors import safe_open

    with safe_open(folder / SINGLE_FILE, "numpy") as weights:
        weight_map = dict.fromkeys(weights.keys(), SINGLE_FILE)
    (path := folder / INDEX_FILE).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2) + "\n")
    return path
