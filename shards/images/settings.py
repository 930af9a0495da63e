"""Settings that say how an image becomes a model's input. They are part of a run's config."""

from typing import Literal

from pydantic import Field

from conceptry.utils.frozen import Frozen

MOST_IMAGE_SIZE = 8192


class Preprocessing(Frozen):
    """How any image is brought to the model's square, in training and afterwards."""

    image_size: int = Field(224, ge=1, le=MOST_IMAGE_SIZE, description="Side of the square input, in pixels.")
    resize: Literal["crop", "squash", "pad"] = Field(
        "crop",
        description="`crop` scales the short side and takes the centre; `squash` scales the whole image; "
        "`pad` takes the centre without scaling and pads a small image.",
    )
    crop_fraction: float = Field(1.0, gt=0, le=1, description="Share of the short side that `crop` keeps.")
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    reduced_jpeg: bool = False


class Augmentation(Frozen):
    """The random changes to a training image. The defaults change nothing."""

    crop_scale: float = Field(
        1.0, gt=0, le=1, description="Smallest share of the area that a random resized crop keeps; 1 is off."
    )
    flip: bool = Field(False, description="Mirror half of the images.")
    vertical_flip: bool = Field(False, description="Turn half of the images upside down.")
    random_crop: bool = Field(
        False, description="Take the crop at a random place, and not the centre. `crop_scale` overrides it."
    )
    color_jitter: float = Field(0.0, ge=0, le=1, description="Range of brightness and saturation changes.")
    shift: float = Field(0.0, ge=0, le=0.5, description="Largest translation, as a share of the side.")

    @property
    def active(self) -> bool:
        return self != Augmentation()
