"""The `train`, `fetch`, `embed` and `search` commands."""

import shlex
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from conceptry.trainer.cli.options import Nproc, Overwrite, TrustCode
from conceptry.trainer.network.trust import trusting_code
from conceptry.utils.console import alike_on_all_ranks
from conceptry.utils.errors import EXIT_FAILED, UserError
from conceptry.utils.launch import Launch, run_local_ranks
from conceptry.utils.process import environment, keep_freed_memory, raise_on_signals, stop_on_signals


def train(
    config: Annotated[
        str,
        Argument(metavar="CONFIG", help="A YAML file, or one of `conceptry presets`, such as digits-eecbm."),
    ],
    overrides: Annotated[
        list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Config keys to set.")
    ] = None,
    nproc: Nproc = 1,
    trust_code: TrustCode = False,
) -> None:
    """Train a model. The same command again resumes it.

    Example: conceptry train photos-codebook data.path=data/mine run.dir=runs/mine
    """
    start_ranks(nproc, ["train", config, *(overrides or []), *["--trust-code"] * trust_code])
    keep_freed_memory()
    # Before the slow imports, during which a signal would kill.
    with stop_on_signals() as stop, trusting_code(trust_code):
        with alike_on_all_ranks():
            values = _read_early(config, overrides or [])
            from conceptry.trainer.config.loading import load_config

            loaded = load_config(config, values)
        from conceptry.trainer.evaluation.results import Scores
        from conceptry.trainer.evaluation.terminal import print_scores
        from conceptry.trainer.training import run

        folder = run.train(loaded, stop=stop)
    if Launch.from_environment().rank == 0:
        metrics = folder.metrics()
        split = "test" if metrics["test"] else "val"
        print_scores(Scores.model_validate(metrics[split]), split)
        print(f"Kept the weights of step {metrics['best_step']} in {folder.model_file}")
        print(f"Curves: tensorboard --logdir {shlex.quote(str(folder.tensorboard))}")


def start_ranks(count: int, arguments: list[str], *, stop_together: bool = True) -> None:
    """For `--nproc` above 1, runs the command in that many processes, and exits with their status."""
    if count == 1:
        return
    if (world := Launch.from_environment().world) > 1:
        raise UserError(f"--nproc starts ranks itself, but this is already one of {world}. Drop it.")
    # With -P the ranks import nothing from the working folder, just as the `conceptry` command does not.
    command = [sys.executable, "-P", "-m", "conceptry", *arguments]
    raise typer.Exit(run_local_ranks(command, count, stop_together=stop_together))


def share_among_ranks(count: int, on_resuming: str) -> None:
    """For a command whose work is safe to leave at any point: starts `--nproc` ranks of it."""
    words = sys.argv[1:]
    end = words.index("--") if "--" in words else len(words)  # what follows that is no option
    start_ranks(count, [*words[:end], "--nproc", "1", *words[end:]], stop_together=False)
    raise_on_signals(f"Stopped by a signal. {on_resuming}")


def _read_early(source: str, overrides: list[str]) -> dict[str, Any]:
    """The overrides. A file that is no sound YAML is refused here, before torch takes seconds to load."""
    from conceptry.trainer.config.documents import parse_overrides, read_yaml

    if Path(source).is_file():
        read_yaml(Path(source))
    return parse_overrides(overrides)


def fetch(
    words: Annotated[
        list[str],
        Argument(metavar="[CONFIG] [KEY=VALUE]...", help="As for train, or only backbone.name=NAME."),
    ],
    trust_code: TrustCode = False,
) -> None:
    """Download a config's backbone, so that nodes with no connection can train on it.

    Example: conceptry fetch cub-eecbm
    """
    from conceptry.trainer.backbones.backbone import Backbone
    from conceptry.trainer.backbones.clip import OPEN_CLIP, Clip, clip_name
    from conceptry.trainer.config.documents import parse_overrides
    from conceptry.trainer.config.loading import build_config, load_config

    unused = {"data.path": "unused"}
    if "=" in words[0] and not Path(words[0]).is_file():
        config = build_config(unused | {"run.dir": "unused", "model.name": "cbm"} | parse_overrides(words))
    else:
        with trusting_code(trust_code):
            config = load_config(words[0], unused | parse_overrides(words[1:]))
    backbone = config.backbone
    Backbone(backbone, config.data.image_size)
    if backbone.name.startswith(OPEN_CLIP):
        Clip(clip_name(backbone.name)).tokens(["x"])  # `annotate` needs its tokenizer too
    if backbone.downloads:
        from huggingface_hub.constants import HF_HUB_CACHE

        print(f"{backbone.name} is in {HF_HUB_CACHE}. The nodes must see that folder; HF_HOME moves it.")
    else:
        print(f"The backbone {backbone.name} needs no download.")


def embed(
    data: Annotated[str, Argument(metavar="DIR", help="Image shards.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder to write the feature shards to.")],
    backbone: Annotated[
        str, Option(metavar="NAME", help="A timm model, or open_clip:MODEL.")
    ] = "resnet18.a1_in1k",
    image_size: Annotated[
        int, Option(min=1, max=8192, help="Side of the backbone's input, in pixels.")
    ] = 224,
    resize: Annotated[Literal["crop", "squash", "pad"], Option(help="As the key data.resize.")] = "crop",
    crop_fraction: Annotated[float, Option(min=0.01, max=1, help="As data.crop_fraction.")] = 1.0,
    interpolation: Annotated[
        Literal["bilinear", "bicubic"], Option(help="As data.interpolation.")
    ] = "bilinear",
    reduced_jpeg: Annotated[bool, Option(help="As data.reduced_jpeg.")] = False,
    weights: Annotated[Path | None, Option(metavar="FILE", help="Local weights for the backbone.")] = None,
    pretrained: Annotated[bool, Option(help="Download the backbone's weights.")] = True,
    batch_size: Annotated[int, Option(min=1, help="Images in one pass.")] = 64,
    precision: Annotated[Literal["auto", "fp32", "bf16"], Option(help="As train.precision.")] = "auto",
    nproc: Nproc = 1,
) -> None:
    """Cache a frozen backbone's features as shards. The same command again resumes.

    Example: conceptry embed data/mine --image-size 128 --out data/features
    """
    share_among_ranks(nproc, "The same command keeps the shards that are finished.")
    from conceptry.shards.images.settings import Preprocessing
    from conceptry.trainer.backbones.backbone import BackboneConfig
    from conceptry.trainer.inference import embed as embedding

    keep_freed_memory()
    config = BackboneConfig(name=backbone, pretrained=pretrained, weights=weights and str(weights.absolute()))
    preprocessing = Preprocessing(
        image_size=image_size,
        resize=resize,
        crop_fraction=crop_fraction,
        interpolation=interpolation,
        reduced_jpeg=reduced_jpeg,
    )
    manifest = embedding.embed(data, out, config, preprocessing, batch_size, precision=precision)
    if Launch.from_environment().rank > 0:
        return
    print(f"{out} holds the features of {sum(split.count for split in manifest.splits.values()):,} images.")
    print(f"Train on them with: conceptry train features-codebook {shlex.quote(f'data.path={out}')}")


def search(
    source: Annotated[
        str, Argument(metavar="[SEARCH]", help="A YAML file, or a preset such as crbm-residual.")
    ] = "digits",
    overrides: Annotated[
        list[str] | None,
        Argument(metavar="[KEY=VALUE]...", help="search.dir, search.trials and so on, or any config key."),
    ] = None,
    overwrite: Overwrite = False,
    trust_code: TrustCode = False,
) -> None:
    """Search hyperparameters with Ray Tune. The same command again resumes.

    Example: conceptry search codebook data.path=data/features search.trials=20
    """
    raise_on_signals("Stopped by a signal while no trial was running. The same command resumes the search.")
    overrides = overrides or []
    if "=" in source and not Path(source).is_file():
        source, overrides = "digits", [source, *overrides]
    values = _read_early(source, overrides)
    from conceptry.tune import channel, display, run, spec

    with trusting_code(trust_code):
        folder = run.search(spec.load_spec(source, values), overwrite=overwrite)
        display.Display(folder).conclude()
        if folder.winners:
            from conceptry.trainer.report.page import write_report

            # A search may keep to the CPUs because the GPUs cannot be used.
            with environment({"CUDA_VISIBLE_DEVICES": ""} if run.keeps_to_cpus(folder.space) else {}):
                print(f"Report: {write_report([folder.path], overwrite=overwrite).page}")
    statuses = {trial.status for trial in folder.trials}
    if channel.Status.FAILED in statuses or channel.Status.COMPLETED not in statuses:
        raise typer.Exit(EXIT_FAILED)
