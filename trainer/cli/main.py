"""Assembles the commands."""

from importlib import metadata
from typing import Annotated

import typer

from conceptry.trainer.cli import (
    annotate,
    bench,
    demo,
    doctor,
    evaluate,
    inspect,
    predict,
    presets,
    relabel,
    review,
    shard,
    train,
)
from conceptry.utils.console import reported_once, show_messages
from conceptry.utils.process import collect_garbage_less_often

app = typer.Typer(
    help="Train concept bottleneck models, and audit whether they use their concepts.\n\n"
    "Example: conceptry demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(shard.app, name="shard")
app.add_typer(bench.app, name="bench")
app.command()(demo.demo)
app.command()(inspect.inspect)
app.command()(relabel.relabel)
app.command()(annotate.annotate)
app.command()(train.embed)
app.command()(presets.presets)
app.command()(train.fetch)
app.command()(train.train)
app.command()(evaluate.evaluate)
app.command()(predict.predict)
app.command()(predict.explain)
app.command()(evaluate.report)
app.command()(review.review)
app.command()(predict.export)
app.command()(train.search)
app.command()(doctor.doctor)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"conceptry {metadata.version('conceptry')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None: ...


def main() -> None:
    collect_garbage_less_often()
    show_messages()
    with reported_once():
        app(prog_name="conceptry")
