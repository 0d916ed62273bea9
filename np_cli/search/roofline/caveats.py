"""What a reader should know about a ranking before they act on it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from np_cli.search.layout import ModelLayout
from np_cli.search.roofline.scorer import Estimate, Roofline
from np_cli.search.roofline.settings import RooflineSettings

_GPUS_IN_A_NODE = 8
_MOST_GPUS = 128


def caveats(layout: ModelLayout, settings: RooflineSettings, ranked: Sequence[Estimate]) -> Iterator[str]:
    server = settings.server
    if not any(each.fits for each in ranked):
        roomiest = max(ranked, key=lambda each: (each.largest_batch, -each.weight_bytes, -each.cache_bytes_per_gpu))
        yield f"No candidate fits {lack_of_room(layout, settings, roomiest)}"
    if settings.tensor_parallel_size > _GPUS_IN_A_NODE:
        yield "The estimates take all GPUs to be linked as in one node. Across nodes, all-reduce is slower."
    if server.version > server.table.newest:
        yield f"np knows the kernels of {server.table.title} up to 0.{server.table.newest}, and assumes those."


def lack_of_room(layout: ModelLayout, settings: RooflineSettings, estimate: Estimate) -> str:
    """Where a mix does not fit, and the fewest GPUs on which it would."""
    gpus, batch = settings.tensor_parallel_size, estimate.largest_batch
    room = f"room for a batch of {batch} at most" if batch else "no room for one request"
    found = f"a batch of {settings.batch} on {gpus} x {settings.hardware.name}: there is {room}."
    serving = None
    for more in filter(layout.divides_among, range(gpus + 1, _MOST_GPUS + 1) if settings.hardware.links else ()):
        if any(group.refusal(estimate.mix.mode_of(group), more) for group in layout.groups):
            continue
        wider = Roofline(layout, replace(settings, tensor_parallel_size=more)).estimate(estimate.mix)
        if wider.fits:
            sooner = f", and one request with -tp {serving}" if serving else ""
            return f"{found} The whole batch fits with -tp {more}{sooner}."
        serving = serving or (more if wider.batch and not batch else None)
    return f"{found} One request fits with -tp {serving}." if serving else found
