"""The `predict`, `explain` and `export` commands."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from rich.console import Console
from rich.text import Text
from typer import Argument, Option

from conceptry.trainer.cli.options import Nproc, Overwrite, TrustCode
from conceptry.trainer.cli.train import share_among_ranks
from conceptry.utils.console import figure_table, print_json
from conceptry.utils.errors import EXIT_MISTAKE, UserError
from conceptry.utils.process import keep_freed_memory

if TYPE_CHECKING:
    from conceptry.trainer.inference.inputs import Unreadable
    from conceptry.trainer.inference.prediction import Prediction

Run = Annotated[Path, Argument(metavar="RUN", help="A run's folder, or an export's.")]
Images = Annotated[list[Path], Argument(metavar="IMAGE...", help="Image files, or folders of them.")]
Out = Annotated[Path, Option(metavar="DIR", help="The folder to write.")]


def predict(
    run: Run,
    images: Images,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="CONCEPT=VALUE", help="Correct a concept. May be repeated.")
    ] = None,
    corrections: Annotated[
        Path | None,
        Option(
            metavar="FILE.csv", help="Each image's own corrections, in the columns image, concept and value."
        ),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with every class and concept.")] = False,
    out: Annotated[
        Path | None, Option(metavar="FILE.csv", help="Write a row for each image instead. It resumes.")
    ] = None,
    nproc: Nproc = 1,
    overwrite: Overwrite = False,
    trust_code: TrustCode = False,
) -> None:
    """Predict the class of images, show the concepts behind it, and correct them.

    Example: conceptry predict demo/runs/codebook digit.png --set closed_loop=1
    """
    if out is not None:
        if as_json:
            raise UserError("--out writes CSV and --json prints JSON. Choose one.")
        share_among_ranks(nproc, "The same command keeps the rows that are finished.")
    elif nproc > 1:
        raise UserError("--nproc shares the rows of a table among ranks. Add --out FILE.csv.")
    from conceptry.trainer.inference.inputs import Unreadable
    from conceptry.trainer.inference.predictor import Predictor
    from conceptry.trainer.inference.table import write_predictions
    from conceptry.trainer.network.trust import trusting_code

    intervene = dict(map(_parse_setting, settings or []))
    if out is not None:
        keep_freed_memory()
        with trusting_code(trust_code):
            written = write_predictions(
                run, images, out, intervene, corrections=corrections, overwrite=overwrite
            )
        if written is None:
            return
        rows, faults = written
        print(f"Wrote {rows:,} row(s) to {out}.")
    else:
        predictions, faults = [], []
        predictor = Predictor(run, trust_code=trust_code)
        for result in predictor.predict_all(images, intervene, corrections=corrections):
            if isinstance(result, Unreadable):
                faults.append(result)
            elif as_json:
                predictions.append(
                    {"class" if key == "label" else key: value for key, value in asdict(result).items()}
                )
            else:
                _print_prediction(result)
        if as_json:
            print_json({"predictions": predictions, "errors": list(map(asdict, faults))})
    end_on(faults)


def explain(
    run: Run,
    images: Images,
    out: Out,
    concepts: Annotated[
        list[str] | None,
        Option(
            "--concept", metavar="NAME", help="Draw this concept, not the twelve likeliest. May be repeated."
        ),
    ] = None,
    overwrite: Overwrite = False,
    trust_code: TrustCode = False,
) -> None:
    """Draw where each concept is seen: a PNG file for each image.

    Example: conceptry explain runs/mine photo.jpg --out maps
    """
    from conceptry.trainer.inference import explain as explaining
    from conceptry.trainer.network.trust import trusting_code

    with trusting_code(trust_code):
        count, faults = explaining.explain(run, images, out, concepts or [], overwrite=overwrite)
    print(f"Wrote {count:,} picture(s) to {out}.")
    end_on(faults)


def export(
    run: Run,
    out: Out,
    form: Annotated[
        Literal["pt2", "onnx"], Option("--format", help="For torch, or for onnxruntime.")
    ] = "pt2",
    overwrite: Overwrite = False,
    trust_code: TrustCode = False,
) -> None:
    """Write a model, with its preprocessing, as a program that needs only torch or onnxruntime.

    Example: conceptry export runs/mine --format onnx --out exported
    """
    from conceptry.trainer.inference import export as exporting
    from conceptry.trainer.inference.export_folder import README
    from conceptry.trainer.network.trust import trusting_code

    with trusting_code(trust_code):
        exporting.export(run, out, form, overwrite=overwrite)
    print(f"Wrote {out}. {out / README} shows how to run it.")


def end_on(faults: "list[Unreadable]") -> None:
    for fault in faults:
        print(f"conceptry: {fault.error}", file=sys.stderr)
    if faults:
        raise typer.Exit(EXIT_MISTAKE)


def _parse_setting(text: str) -> tuple[str, str]:
    name, _, value = text.rpartition("=")  # a concept's name may hold one too
    if not name:
        raise UserError(f"--set {text} is not CONCEPT=VALUE, such as has_wings=1 or shape=round.")
    return name, value


def _print_prediction(prediction: "Prediction") -> None:
    from conceptry.trainer.inference.prediction import CONCEPTS_SHOWN

    console = Console()
    verdict = Text.assemble(
        f"{prediction.image}: ", (prediction.label, "bold"), f" ({prediction._certainty()})"
    )
    console.print(verdict, soft_wrap=True)
    ranked = prediction._ranked()
    table = figure_table("concept", "value", "contribution", show_edge=False)
    for concept, value, _ in ranked[:CONCEPTS_SHOWN]:
        table.add_row(Text(concept.name), Text(value), f"{concept.contribution:+z.2f}")
    table.add_section()
    for name, part in prediction._other_parts():
        table.add_row(Text(name, "italic"), "", f"{part:+z.2f}")
    console.print(table)
    for concept, _, predicted in ranked:
        if concept.intervened:
            print(f" {concept.name} was set; the model said {predicted}.")
    more = " --json has every concept." if len(ranked) > CONCEPTS_SHOWN else ""
    print(f" The side channel's share of this decision is {prediction.side_channel_share:.0%}.{more}\n")
