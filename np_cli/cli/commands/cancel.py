"""np cancel"""

from np_cli.api.experiment import Experiment
from np_cli.cli.job_facts import job_facts
from np_cli.cli.options import HERE, Folder, FormatOption, OutputFormat
from np_cli.cli.output import show, show_json
from np_cli.workspace.jobs import CANCELLED, Jobs
from np_cli.workspace.layout import find_experiment


def command(folder: Folder = HERE, format: FormatOption = OutputFormat.TABLE) -> None:
    job = Experiment(folder).cancel()
    if format is OutputFormat.JSON:
        show_json(job and job_facts(Jobs(find_experiment(folder)[0]), job, format))
    elif job is None:
        show("No job of this experiment is running.")
    elif job.status == CANCELLED:
        show(f"Cancelled job {job.id}. What had finished is kept, and `np run` resumes from there.")
    else:
        show(f"Job {job.id} was not cancelled: its status is {job.status}.")
