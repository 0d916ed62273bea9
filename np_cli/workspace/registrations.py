"""Registering a model or a data set under a name."""

from pathlib import Path

from np_cli.config.parsing import parse
from np_cli.config.problems import Problems
from np_cli.config.project import DatasetRegistration, ModelRegistration
from np_cli.config.scaffold import registration_text
from np_cli.workspace.arguments import described_by, drop_registration_keys
from np_cli.workspace.layout import WorkspaceDir, check_name
from np_cli.workspace.sources import local_path, move_paths, resolve_dataset, resolve_model
from np_cli.writing import refuse_existing, write_texts


def register(workspace: WorkspaceDir, kind: str, file: str, name: str | None, *, force: bool = False) -> Path:
    """Registers what a YAML file describes, or else the model or data set `file` itself."""
    problems, given = Problems(), Path(file)
    document, base = described_by(file, problems)
    at = document.at()
    entry = parse(ModelRegistration, at, problems) if kind == "model" else parse(DatasetRegistration, at, problems)
    problems.raise_any()
    assert entry is not None
    name_where = "--name" if name else document.at("name").where
    name = name or entry.name or (given.stem if given.is_file() else local_path(file, Path.cwd()).name)
    check_name(name, f"a {kind}", name_where)
    path = workspace.root / f"{kind}s" / f"{name}.yaml"
    entries = drop_registration_keys(document)
    move_paths(document.at(), None, base, path.parent, workspace)
    resolve = resolve_model if kind == "model" else resolve_dataset
    resolve(document.at(), path.parent, None, problems)  # with no workspace: one registration cannot name another
    problems.raise_any()
    if path.exists() and path.resolve() == given.resolve():
        return path
    if not force:
        refuse_existing(path, f"The {kind} `{name}`", "Choose another `--name`, or replace it with `--force`.")
    workspace.ensure_state()
    write_texts(path.parent, {path.name: registration_text(kind, entries)}, force=force)
    return path
