"""Options that several commands share."""

from typing import Annotated

from typer import Option

Nproc = Annotated[int, Option(min=1, help="Start this many ranks on this machine.")]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Also replace files that conceptry did not write, or that you changed.")
]
TrustCode = Annotated[
    bool, Option("--trust-code", help="Run the model's own code, although you did not train with it.")
]
