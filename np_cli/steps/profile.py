"""The adapter of profile. All entries are one task, so that their runs are interleaved."""

from dataclasses import asdict

from np_cli.measure.profile import TimingRequest, profile
from np_cli.steps.checkpoints import stored_file, stored_folder
from np_cli.steps.jobs import Context, Outcome, ProfileJob
from np_cli.steps.samples import open_data, random_data


def run(job: ProfileJob, context: Context) -> Outcome:
    files = [stored_file(entry.model) for entry in job.entries]
    requests = [
        TimingRequest(file.path, entry.num_executions, entry.timeout, device=job.device)
        for entry, file in zip(job.entries, files, strict=True)
    ]
    folder = stored_folder(job.entries[0].model)
    samples = open_data(job.data, folder) if job.data else random_data(folder)
    results = profile(requests, [file.runtime for file in files], samples, progress=context.progress)
    return Outcome({"entries": [asdict(result) for result in results]})
