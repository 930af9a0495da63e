"""The whole of `annotate` against the loop in open_clip's README, which only computes the scores."""

import itertools
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from conceptry.shards.format.source import Sample, Source
from conceptry.shards.writing.writer import write_shards
from conceptry.trainer.annotation.annotate import Options, annotate
from conceptry.trainer.annotation.phrases import Cutoffs
from conceptry.trainer.backbones.backbone import Precision, precision_on
from conceptry.trainer.backbones.clip import Clip, clip_name
from conceptry.trainer.bench.loader import made_photo
from conceptry.trainer.bench.timing import Row, measure
from conceptry.trainer.distributed.devices import choose_device
from conceptry.trainer.distributed.ranks import Ranks

FEW, MANY, PHOTOS = 100, 4500, 64
_WORDS = (
    "red blue green yellow black white brown grey pink orange purple golden silver dark pale",
    "long short round flat pointed curved striped spotted shiny rough soft thin thick small large",
    "tail wing beak leg ear nose leaf stem wheel door roof window handle shell fin horn petal sail paw eye",
)


def benchmark_annotate(model: str, images: int, precision: Precision, repeats: int) -> list[Row]:
    """Every call loads the model. No phrase is dropped, so all are written."""
    name, device = clip_name(model), choose_device()
    phrases = [f"a {' '.join(words)}" for words in itertools.product(*map(str.split, _WORDS))]
    options = Options(name, cutoffs=Cutoffs(1, -1), precision=precision, progress=False)
    with tempfile.TemporaryDirectory() as scratch:
        folder, numbers = Path(scratch), itertools.count()
        photos = [made_photo(seed) for seed in range(PHOTOS)]
        files = [folder / f"{number}.jpg" for number in range(images)]
        for file, photo in zip(files, itertools.cycle(photos)):
            file.write_bytes(photo)
        samples = [Sample(file.name, file, 0, np.zeros(0, np.float32), "train") for file in files]
        write_shards(Source("made photos", [], ["photo"], samples), folder / "shards", progress=False)

        def ours(count: int) -> None:
            (folder / "phrases.txt").write_text("\n".join(phrases[:count]))
            annotate(str(folder / "shards"), folder / "phrases.txt", folder / f"out{next(numbers)}", options)

        variants = {
            "bare": partial(_bare, name, files, phrases[:FEW], options, device),
            "conceptry": partial(ours, FEW),
            f"conceptry-{MANY}": partial(ours, MANY),
        }
        Clip(name)  # so that no variant pays for the download or the imports
        rows = measure(f"{FEW}-phrases", variants, repeats=repeats, warmup=0, device=device)
    return [replace(row, details={"images_per_second": images / row.seconds}) for row in rows]


@torch.inference_mode()
def _bare(name: str, files: list[Path], phrases: list[str], options: Options, device: torch.device) -> None:
    import open_clip

    clip = Clip(name)
    model, settings = clip.model.to(device), open_clip.get_model_preprocess_cfg(clip.model)
    preprocess = open_clip.transform.image_transform_v2(open_clip.transform.PreprocessCfg(**settings), False)
    loader = torch.utils.data.DataLoader(
        files,  # type: ignore[arg-type, var-annotated]
        options.batch_size,
        num_workers=Ranks(device).loader_workers(None, images=True),
        collate_fn=lambda batch: torch.stack([preprocess(Image.open(file)) for file in batch]),
    )
    with torch.autocast(device.type, torch.bfloat16, precision_on(device, options.precision) == "bf16"):
        texts = model.encode_text(clip.tokenizer(phrases).to(device), normalize=True)
        torch.cat(
            [(model.encode_image(batch.to(device), normalize=True) @ texts.T).cpu() for batch in loader]
        )
