"""The adapter of profile. All entries are one task, so that their runs are interleaved."""

from dataclasses import asdict

from np_cli.measure.profile import ProfileRequest, profile
from np_cli.steps.checkpoints import stored_file, stored_folder
from np_cli.steps.jobs import SEED, Context, Outcome, ProfileJob
from np_cli.steps.samples import open_data


def run(job: ProfileJob, context: Context) -> Outcome:
    files = [stored_file(entry.model) for entry in job.entries]
    requests = [
        ProfileRequest(file.path, entry.num_executions, entry.timeout, device=job.device)
        for entry, file in zip(job.entries, files, strict=True)
    ]
    samples = open_data(job.data, stored_folder(job.entries[0].model)) if job.data else None
    results = profile(requests, files[0].runtime, samples, seed=SEED, progress=context.progress)
    return Outcome({"entries": [asdict(result) for result in results]})
