"""np status"""

from np_cli.cli.job_facts import job_facts
from np_cli.cli.options import HERE, Folder, FormatOption, OutputFormat
from np_cli.cli.output import warn
from np_cli.cli.tables import show_facts
from np_cli.report.model import REPORT_FILE, read_report
from np_cli.report.trials import verdict
from np_cli.runner.freshness import RUN_AGAIN, changes
from np_cli.workspace.jobs import RUNNING, Jobs
from np_cli.workspace.layout import experiment_name, find_experiment


def command(folder: Folder = HERE, format: FormatOption = OutputFormat.TABLE) -> None:
    workspace, folder = find_experiment(folder)
    jobs = Jobs(workspace)
    job, has_report = jobs.latest(folder), (folder / REPORT_FILE).exists()
    if job:
        show_facts(job_facts(jobs, job, format), format)
    else:  # np's own folder was deleted, or it never ran
        report = read_report(folder) if has_report else None
        ending = {"status": report.status, "result": verdict(report)} if report else {"status": "not run"}
        no_job = {"id": None} if format is OutputFormat.JSON else {}
        show_facts({**no_job, "experiment": experiment_name(folder), **ending}, format)
    if has_report and not (job and (job.status == RUNNING or job.error)):
        warn(*(f"{text} {RUN_AGAIN}" for text in changes(folder, read_report(folder))))
