"""CLIP and SigLIP through open_clip: their image tower as a backbone, and their embeddings of texts."""

import json
import logging
import shlex
from collections.abc import Callable, Sequence
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from conceptry.shards.images.settings import Preprocessing
from conceptry.trainer.backbones.pretrained import from_cache_or_hub
from conceptry.trainer.internals.open_clip import encode_without_padding
from conceptry.utils.errors import UserError

T = TypeVar("T")
OPEN_CLIP = "open_clip:"  # starts the name of such a backbone
CONFIG_FILE = "open_clip_config.json"
# open_clip's defaults
OPENAI_PIXELS = {"mean": (0.48145466, 0.4578275, 0.40821073), "std": (0.26862954, 0.26130258, 0.27577711)}
TEXTS_IN_A_PASS = 256


def clip_name(given: str) -> str:
    """A folder's absolute path, or a repository on the hub, also for open_clip's `ARCHITECTURE/TAG`."""
    name = given.removeprefix(OPEN_CLIP).removeprefix("hf-hub:").removeprefix("local-dir:")
    if (folder := Path(name).expanduser()).is_dir():
        return str(folder.resolve())
    open_clip = _library()
    architecture, _, tag = name.partition("/")
    if architecture in open_clip.list_models():
        if not (repository := open_clip.get_pretrained_cfg(architecture, tag).get("hf_hub")):
            tags = ", ".join(open_clip.list_pretrained_tags_by_model(architecture)) or "none"
            raise UserError(f"Name the model as {architecture}/TAG, with one of open_clip's tags: {tags}.")
        return "/".join(repository.split("/")[:2])
    if name.count("/") != 1 or name.startswith((".", "/", "~")):
        raise UserError(
            f"'{given}' is neither a folder, nor an open_clip repository such as timm/ViT-B-16-SigLIP, nor "
            "an architecture and tag such as ViT-B-16/openai."
        )
    return name


def clip_config(name: str) -> dict[str, Any]:
    from huggingface_hub import hf_hub_download

    def read() -> dict[str, Any]:
        file = Path(name, CONFIG_FILE) if Path(name).is_absolute() else hf_hub_download(name, CONFIG_FILE)
        config = json.loads(Path(file).read_bytes())
        return {"model_cfg": config["model_cfg"], "preprocess_cfg": config.get("preprocess_cfg", {})}

    return _loaded(name, read)


class ImageTower(nn.Module):
    """A CLIP's image encoder. Its embeddings have the length √width, so that cosines are linear in them."""

    def __init__(self, visual: nn.Module) -> None:
        super().__init__()
        self.visual = visual

    @classmethod
    def untrained(cls, model_config: dict[str, Any]) -> "ImageTower":
        text = {"vocab_size": 1, "width": 1, "heads": 1, "layers": 1}  # which is dropped
        width, vision = model_config["embed_dim"], model_config["vision_cfg"]
        return cls(_library().CLIP(width, vision, text, model_config.get("quick_gelu", False)).visual)

    def forward(self, pixels: Tensor) -> Tensor:
        embeddings = self.visual(pixels).float()
        return functional.normalize(embeddings) * embeddings.shape[1] ** 0.5


class Clip:
    """A loaded CLIP or SigLIP, with both towers and its tokenizer. `name` is as `clip_name` gives it."""

    def __init__(self, name: str) -> None:
        open_clip = _library()
        self.name, self._source = name, f"{'local-dir' if Path(name).is_absolute() else 'hf-hub'}:{name}"
        clip_config(name)  # names a missing file more plainly
        self.model = _loaded(name, lambda: open_clip.create_model(self._source, require_pretrained=True))
        self.model.eval()
        self.tower = ImageTower(self.model.visual)
        self._settings = open_clip.get_model_preprocess_cfg(self.model)
        self.mean, self.std = tuple(self._settings["mean"]), tuple(self._settings["std"])

    @property
    def preprocessing(self) -> Preprocessing:
        size = self._settings["size"]
        return Preprocessing(
            image_size=size if isinstance(size, int) else size[0],
            resize="squash" if self._settings["resize_mode"] == "squash" else "crop",
            interpolation="bilinear" if self._settings["interpolation"] == "bilinear" else "bicubic",
            reduced_jpeg=False,
        )

    @cached_property
    def tokenizer(self) -> Callable[[Sequence[str]], Tensor]:
        return _loaded(self.name, lambda: _library().get_tokenizer(self._source))

    def tokens(self, texts: Sequence[str]) -> Tensor:
        """Refuses a text that the model would cut short."""
        tokens = self.tokenizer(list(texts))
        with_another_word = self.tokenizer([f"{text} x" for text in texts])
        if cut := (tokens == with_another_word).all(1).nonzero().tolist():
            raise UserError(
                f"The phrase '{texts[cut[0][0]][:60]}...' is past the limit of {tokens.shape[1]} tokens that "
                f"{self.name} reads. Shorten it."
            )
        return tokens

    @torch.inference_mode()
    def embed_texts(
        self, tokens: Tensor, device: torch.device, advance: Callable[[int], None], bf16: bool = False
    ) -> Tensor:
        """(N, width) of length 1, in float32 on the CPU."""
        self.model.to(device)
        order, parts = tokens.count_nonzero(1).argsort(stable=True), []
        with torch.autocast(device.type, torch.bfloat16, bf16):
            for rows in order.split(TEXTS_IN_A_PASS):
                parts.append(encode_without_padding(self.model, tokens[rows].to(device)).float().cpu())
                advance(len(rows))
        return functional.normalize(torch.cat(parts))[order.argsort()]


def _library() -> Any:
    if find_spec("open_clip") is None:
        raise UserError("This needs open_clip. Install it with `pip install 'conceptry[annotate]'`.")
    import open_clip

    logging.getLogger("open_clip").setLevel(logging.CRITICAL)  # it warns of each file that is not cached yet
    return open_clip


def _loaded(name: str, load: Callable[[], T]) -> T:
    local = Path(name).is_absolute()
    try:
        return load() if local else from_cache_or_hub(load, Exception)
    except ModuleNotFoundError as error:  # such as transformers, for SigLIP's tokenizer
        package = str(error.name).partition(".")[0]
        raise UserError(f"The model '{name}' needs {package}. Run `pip install {package}`.") from error
    except Exception as error:  # open_clip and the hub's client share no base class for theirs
        remedy = f"It needs {CONFIG_FILE} and open_clip's weights."
        if not local:
            remedy += (
                " If this machine has no connection, run `conceptry fetch "
                f"{shlex.quote(f'backbone.name={OPEN_CLIP}{name}')}` on one that has."
            )
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"The model '{name}' could not be loaded: {reason}\n{remedy}") from error
