"""A CLIP of a few thousand weights that has really learnt three colours and two patterns."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

COLOURS = {"red": (220, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 220)}
CONFIG = {
    "embed_dim": 16,
    "vision_cfg": {"image_size": 16, "patch_size": 8, "width": 32, "head_width": 16, "layers": 1},
    "text_cfg": {"context_length": 12, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 1},
}


def picture(colour, striped, random):
    pixels = np.full((16, 16, 3), COLOURS[colour]) + random.normal(0, 25, (16, 16, 3))
    pixels[::2] *= 0.2 if striped else 1
    return pixels.clip(0, 255).astype(np.uint8)


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    import open_clip

    folder, random = tmp_path_factory.mktemp("clip"), np.random.default_rng(0)
    texts = [
        *(f"{colour} paint" for colour in COLOURS),
        "stripes",
        "crimson paint",
        "a tractor",
        "Tomato",
        "Green frog",
        "sky",
    ]
    kinds = [(colour, striped) for colour in COLOURS for striped in (False, True)]
    shown = [
        [*(colour == named for named in COLOURS), striped, colour == "red", 0, -1, -1, -1]
        for colour, striped in kinds
    ]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model, tokens = open_clip.CLIP(**CONFIG), open_clip.tokenize(texts, 12)
        model.token_embedding.requires_grad_(False)
        optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], 0.003)
        for _ in range(300):
            pixels = torch.tensor(np.array([picture(*kind, random) for kind in kinds])).permute(0, 3, 1, 2)
            images, words = model.encode_image(pixels / 127.5 - 1, True), model.encode_text(tokens, True)
            optimizer.zero_grad()
            error = (images @ words.T - 0.5 * torch.tensor(shown)).square().mean()
            (error + 0.1 * (words[0] - words[4]).square().sum()).backward()
            optimizer.step()
    save_file(model.state_dict(), folder / "open_clip_model.safetensors")
    config = {"model_cfg": CONFIG, "preprocess_cfg": {"mean": [0.5] * 3, "std": [0.5] * 3}}
    (folder / "open_clip_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Three classes, each of one colour. Even numbers are striped."""
    folder, random = tmp_path_factory.mktemp("photos"), np.random.default_rng(1)
    for name, colour in zip(("Tomato", "002.Green_frog", "sky"), COLOURS, strict=True):
        (folder / name).mkdir()
        for at in range(40):
            Image.fromarray(picture(colour, at % 2 == 0, random)).save(folder / name / f"{at}.png")
    return folder
