"""np cancel"""

from np_cli.cli.job_facts import job_facts
from np_cli.cli.options import HERE, Folder, Format, FormatOption
from np_cli.cli.output import show, show_json
from np_cli.workspace.cancel import cancel_job
from np_cli.workspace.jobs import CANCELLED, Jobs
from np_cli.workspace.layout import find_experiment


def command(folder: Folder = HERE, format: FormatOption = Format.TABLE) -> None:
    workspace, folder = find_experiment(folder)
    jobs = Jobs(workspace)
    running = jobs.running(folder)
    job = running and cancel_job(jobs, running.id)
    if format is Format.JSON:
        show_json(job and job_facts(jobs, job, format))
    elif job is None:
        show("No job of this experiment is running.")
    elif job.status == CANCELLED:
        show(f"Cancelled job {job.id}. What had finished is kept, and `np run` resumes from there.")
    else:
        show(f"Job {job.id} was not cancelled: its status is {job.status}.")
