"""Copying a model out of the store, with a manifest, if it is a result that can be trusted."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from np_cli.config.measures import OUTPUT_MODEL
from np_cli.config.problems import shown, suggest
from np_cli.data.side_files import CONFIG_FILE
from np_cli.errors import InputError, RequirementError
from np_cli.models.hub import local_copy_notes
from np_cli.progress import Progress, silent
from np_cli.report.model import Report, Status, TrialReport, read_report
from np_cli.report.trials import find_trial
from np_cli.runner import released_reports
from np_cli.runner.destination import Destination
from np_cli.runner.export_sources import LastRun
from np_cli.runner.freshness import changes, describe_later_job, later_job
from np_cli.runner.manifest import describe_result, needs_vnni
from np_cli.runner.search import apply_mix, check_for_export
from np_cli.runner.space import explaining_lack_of_space
from np_cli.search.mix import MIX_FILE
from np_cli.targets.lookup import graph_suffixes
from np_cli.workspace.digests import folder_hashes
from np_cli.workspace.layout import find_experiment
from np_cli.workspace.store import Store
from np_cli.writing import staging

_UNFINISHED = {Status.FAILED: "failed", Status.CANCELLED: "was cancelled"}


@dataclass(frozen=True)
class Export:
    output: Path
    checkpoint: str
    files: list[str]
    warnings: list[str]


def export_result(
    given: Path,
    output: Path,
    checkpoint: str = OUTPUT_MODEL,
    *,
    trial: int | None = None,
    force: bool = False,
    anyway: bool = False,
    trust_code: bool = False,
    progress: Progress = silent,
) -> Export:
    """Exports what the last run made. A file with other contents is replaced only with `force`."""
    workspace, folder = find_experiment(given)
    whole, name, output = read_report(folder), checkpoint.upper(), output.expanduser()
    report = find_trial(whole, trial) if whole.trials or trial is not None else whole
    last = LastRun(folder, report, Store(workspace.state), trust_code)
    _refuse_absent(last, checkpoint)
    is_named_as_file = output.suffix.lower() in (*graph_suffixes(), ".safetensors")
    if output.is_file() or (is_named_as_file and not output.exists()):
        fix = "Name a folder: it will hold the model, its manifest and what is needed to use it."
        raise InputError("An export is a folder, not a file.", fix, str(output))
    destination = Destination(output, force, "--output")
    destination.check(last.model_folders())
    steps = last.steps_behind(name)
    unmet = [*report.unmet(), *released_reports.ruin(report, name, steps)]
    doubts = [*(f"Not met: {text}" for text in unmet), *_doubts(last, whole), *_unasked_full_range(last, name)]
    if doubts and not anyway:
        misses_requirement = bool(unmet) and report.status not in _UNFINISHED
        raise _refusal(folder, doubts, misses_requirement or report.status is Status.REQUIREMENT_NOT_MET)
    with explaining_lack_of_space(), staging(output) as staged:
        hashes, warnings = _stage(last, name, destination, staged.new, progress)
        description = describe_result(report, name, steps, doubts, staged.new)
        files = destination.take_export(staged, description, hashes, ())
    warnings += local_copy_notes()
    warnings += [f"{step.id}: {text}" for step in steps for text in step.warnings if text not in warnings]
    if assignments := report.environment.assignments:
        warnings.append(f"The last run overrode the YAML files with `--set`: {', '.join(assignments)}.")
    return Export(output, name, files, [*doubts, *warnings])


def _refuse_absent(last: LastRun, checkpoint: str) -> None:
    report, name = last.report, checkpoint.upper()
    if name not in report.checkpoints:
        problem = f"{_subject(report)} made no model named `{checkpoint}`."
        if report.status not in _UNFINISHED:
            raise InputError(problem, suggest(name, report.checkpoints), "--checkpoint")
        raise InputError(problem + _cause(report), "It did not finish. `np report` says why, and `np run` resumes it.")
    if last.is_empty(name):
        problem = "The search found nothing within its budget, so there is no model."
        raise RequirementError(problem, "Widen it.", shown(last.folder))


def _doubts(last: LastRun, whole: Report) -> list[str]:
    """Why the result may not answer what the user last asked. In a sweep, `whole` is the report of all trials."""
    report, doubts = last.report, []
    if report.status in _UNFINISHED:
        doubts.append(f"{_subject(report)} {_UNFINISHED[report.status]}, so it is not proven.{_cause(report)}")
    elif report.status is Status.REQUIREMENT_NOT_MET and not report.unmet():
        doubts.append(f"{_subject(report)} missed a requirement.")
    if job := later_job(last.folder, whole):
        doubts.append(describe_later_job(job))
    return doubts + changes(last.folder, report, thorough=True)


def _unasked_full_range(last: LastRun, checkpoint: str) -> list[str]:
    is_unasked = released_reports.took_machines_instruction_set(last.report, last.steps_behind(checkpoint))
    if not (is_unasked and (key := last.stored_key(checkpoint)) and needs_vnni(last.store.artifacts(key))):
        return []
    return [
        "np 0.1 gave this model full-range INT8 weights, which an x86 without VNNI computes wrongly. "
        "A new run makes weights that are right on every processor, unless you set `instruction_set`."
    ]


def _refusal(folder: Path, doubts: Sequence[str], misses_requirement: bool) -> InputError | RequirementError:
    problem = "\n  ".join(("Nothing is exported.", *doubts))
    anyway = "`--anyway` exports the result as it is, and says so in the manifest."
    if misses_requirement:
        fix = f"Change the settings or the requirement, and run it again. {anyway}"
        return RequirementError(problem, fix, shown(folder))
    return InputError(problem, f"Let `np run` finish, which reuses what is still valid. {anyway}", shown(folder))


def _subject(report: Report) -> str:
    return f"Trial {report.trial}" if isinstance(report, TrialReport) else "The last run"


def _cause(report: Report) -> str:
    return f" It ended with: {report.error.splitlines()[0]}" if report.error else ""


def _stage(
    last: LastRun, checkpoint: str, destination: Destination, folder: Path, progress: Progress
) -> tuple[Mapping[str, str], list[str]]:
    """Fills the folder. Returns its files' hashes, and any warnings."""
    with last.files(checkpoint, scratch=folder.parent) as sources:
        if MIX_FILE in sources and CONFIG_FILE not in sources:
            last.verify(checkpoint, folder_hashes(sources[MIX_FILE].parent))
            model = last.input_of(checkpoint)
            check_for_export(destination, model, sources[MIX_FILE], last.trust_code)
            applied = apply_mix(model, sources[MIX_FILE].parent, folder, None, progress, last.trust_code)
            return folder_hashes(folder), list(applied.warnings)
        destination.check_files(sources)
        for count, (name, file) in enumerate(sources.items()):
            progress("Copying", count, len(sources))
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / name)
    last.verify(checkpoint, hashes := folder_hashes(folder))
    return hashes, []
