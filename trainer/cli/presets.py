"""The `presets` command."""

from collections.abc import Mapping

from rich.console import Console
from rich.table import Table
from rich.text import Text


def presets() -> None:
    """List the data recipes and the models. Each pair is a preset, such as photos-codebook.

    Example: conceptry presets
    """
    from conceptry.trainer.config.presets import Preset, data_names, data_recipe, model_names, model_recipe

    recipes = {name: data_recipe(name) for name in data_names()}
    variants = {
        Preset(data, name).name: variant.description
        for data, recipe in recipes.items()
        for name, variant in recipe.variants.items()
    }
    tuned = {
        Preset(data, model).name: how
        for data, recipe in recipes.items()
        for model, how in recipe.tuned.items()
    }
    print("A preset is DATA-MODEL, for any pair. For example:")
    print("  conceptry train photos-codebook data.path=data/mine")
    _print_list("DATA", {name: recipe.description for name, recipe in recipes.items()})
    _print_list("MODEL", {name: model_recipe(name).description for name in model_names()})
    _print_list("Presets for one data set alone", variants)
    _print_list("Tuned on real data's validation split (docs/results.md)", tuned)
    print("\nNo other pair is tuned. `conceptry search` can tune one on your data.")


def _print_list(title: str, descriptions: Mapping[str, str]) -> None:
    table = Table(box=None, show_header=False, padding=(0, 0, 0, 2))
    table.add_column(no_wrap=True)
    for name, description in descriptions.items():
        table.add_row(name, Text(description))
    Console().print("", Text(title, style="bold"), table, sep="\n")
