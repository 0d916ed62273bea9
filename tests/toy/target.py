"""A target that np does not know, as `np validate` sees it."""

from np_cli.formats.precision import Precision
from np_cli.quantize.llm.settings import CheckpointSupport
from np_cli.targets.target import Target
from tests.toy.format import TOY3

PRECISION = Precision(TOY3, name="TOY3")
CHECKPOINTS = CheckpointSupport(
    "Toy",
    writer="tests.toy.backend:ToyWriter",
    schemes=(PRECISION,),
    file="toy.txt",
    opener="tests.toy.backend:open_toy",
)
TOY = Target("toy", "Toy", library="tests.toy", usual_steps="aq", checkpoints=CHECKPOINTS)
