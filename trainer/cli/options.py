"""Options that several commands share."""

from typing import Annotated

from typer import Option

Overwrite = Annotated[
    bool, Option("--overwrite", help="Also replace files that conceptry did not write, or that you changed.")
]
TrustCode = Annotated[
    bool, Option("--trust-code", help="Run the model's own code, although you did not train with it.")
]
