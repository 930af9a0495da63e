"""What conceptry needs from open_clip beyond its public interface."""

from typing import Any

from torch import Tensor, nn

from conceptry.utils.process import patched


def encode_without_padding(model: Any, tokens: Tensor) -> Tensor:
    """A causal text tower that is read at a text's end never sees the padding, which is nine tenths of a
    phrase's work. Any other tower gets all its tokens."""
    if getattr(model, "attn_mask", None) is None or model.text_pool_type != "argmax":
        return model.encode_text(tokens)
    length = int(tokens.argmax(1).max()) + 1
    positions = nn.Parameter(model.positional_embedding[:length], requires_grad=False)
    with patched(model, positional_embedding=positions, attn_mask=model.attn_mask[:length, :length]):
        return model.encode_text(tokens[:, :length])
