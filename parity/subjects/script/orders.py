"""What the probe in a script's process is told to do. It travels in an environment variable."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

from parity.subjects.script.site.sitecustomize import launchers

VARIABLE = "PARITY_SCRIPT"
"""`site/sitecustomize.py` knows it by this name too."""
LOADED = 0.15625
"""In a `redrawn` run, the value of all that is loaded. It is exact in every float type."""


@dataclass(frozen=True)
class Orders:
    folder: str
    """Where the recording goes."""
    steps: int
    seed: int = 0
    """For a script that sets none. Each rank adds its number, so that none is helped to agree."""
    supervisor: int = 0
    """The process that will end the run; 0 if the ranks are on their own, as on a cluster."""
    reference: bool = False
    counts_skipped: bool = False
    """Whether the steps that loss scaling skips are among `steps`."""
    given: str = ""
    """A recording of values that take the place of the script's own."""
    float64: bool = False
    """Every cast and factory gives float64, from the import of the framework on."""
    redrawn: bool = False
    """Every random draw gives other numbers, which shows the variables that come from one."""
    has_stages: bool = False
    """The ranks are a pipeline, whose later stages begin a step only once the first has run."""
    nudge: float = 0.0
    draw: int = 0
    """Seeds the nudges and the random rounding."""
    rounds: bool = False
    unnudged: str = ""
    """A recording of the same run without nudges, whose signs the layers' outputs are to keep;
    or, in a run that `infers`, whose tokens it is to go on with."""
    bare: bool = False
    """The script calls no module, so nothing tells when a forward pass begins."""
    by_hand: bool | None = None
    """Whether a step begins before any optimizer exists. None in a command's first run."""
    undone: int | None = None
    """How many steps the script takes first, and then undoes. None in a command's first run."""
    damping: float = 1.0
    """Multiplies each loss, to take clipping out of play."""
    device: str = "auto"
    """`--device`: auto, cpu, stand-in or cuda."""
    gpus: int = 1
    """How many stand-in GPUs a process sees, if no launcher has said how many ranks there are."""
    jax_devices: int = 0
    """If not 0, jax has so many CPU devices, whatever the script asks for."""
    eager: bool = False
    """`torch.compile` compiles nothing, so that every layer can be seen."""
    fed: str = ""
    """A file that says which of the candidate's rows and draws take the place of the script's."""
    epoch_length: int = 0
    """Each loader ends its epoch after so many batches, so that the next one's order is seen."""
    left_out: Sequence[str] = ()
    """The kinds of large tensors that are named and not kept, but for the first values."""
    left_out_of: Sequence[int] | None = None
    """The variables that this is for, if not all."""
    keeps_own_start: bool = False
    """Its own first values are kept even where it is given others."""
    sums: bool = False
    """Layers' outputs are recorded as sums of neighbours."""
    threads: int = 0
    """If not 0, the forward and backward passes have so many."""
    infers: bool = False
    """The script has no optimizer. All its passes, up to its end, are one step."""
    goes_on: bool = False
    """After its last step, it runs until the next begins, to evaluate and to print."""
    saves: bool = False
    """It runs to its end unrecorded, for another command to resume."""
    moment: str = ""
    """Of a run that `saves`: when its weights and slots are recorded after all."""
    resumes: bool = False
    """What it has loaded is recorded too."""
    after: int = 0
    """So many steps come before the first that is recorded."""
    border: str = ""
    """A recording of the weights and slots that it is to have after those."""
    inherited: str = field(default_factory=lambda: " ".join(launchers()))
    """What has launched `parity` itself, and so says nothing of the reference's ranks."""

    @property
    def runs_to_its_end(self) -> bool:
        return self.saves or self.infers

    def encoded(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def of_this_process(cls) -> "Orders":
        return cls(**json.loads(os.environ[VARIABLE]))
