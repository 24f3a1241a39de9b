"""From an image to a model's input."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor

NORMALIZE = {  # mean and std
    "none": ((0.0,) * 3, (1.0,) * 3),
    "half": ((0.5,) * 3, (0.5,) * 3),
    "imagenet": (IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD),
}


@dataclass(frozen=True)
class Input:
    size: int  # the height
    mean: tuple[float, ...]
    std: tuple[float, ...]
    interpolation: str = "bilinear"
    crop: float = 1.0  # the share of a photograph's shorter side that is kept
    cropped: int | None = None  # squares up to this side are cropped already; None: up to `size`
    dense: bool = False  # for segmentation, which keeps the whole scene and its aspect ratio

    def fit(self, image: np.ndarray) -> np.ndarray:
        """Resize the shorter side to size / crop, and cut out the centre."""
        height, width, _ = image.shape
        if self.dense or height == width <= (self.size if self.cropped is None else self.cropped):
            return image
        short, side = int(self.size / self.crop), self.size
        width, height = (short * length // min(width, height) for length in (width, height))
        left, top = round((width - side) / 2), round((height - side) / 2)
        method = Image.Resampling[self.interpolation.upper()]
        resized = Image.fromarray(image).resize((width, height), method)
        return np.asarray(resized.crop((left, top, left + side, top + side)))

    def batch(self, images: Sequence[np.ndarray], device: torch.device | str = "cpu") -> Tensor:
        """Fitted uint8 images (H, W, 3) -> (B, 3, h, w). Small ones are enlarged on the device."""
        runs = (np.stack(list(run)) for _, run in itertools.groupby(images, np.shape))
        x = torch.cat([self.resized(torch.from_numpy(run).to(device)) for run in runs])
        for channel, mean, std in zip(x.unbind(1), self.mean, self.std, strict=True):
            channel.sub_(mean).div_(std)
        return x

    def resized(self, images: Tensor) -> Tensor:
        x = images.permute(0, 3, 1, 2).contiguous() / 255
        size = self.size, round(self.size * x.shape[3] / x.shape[2])
        if x.shape[2:] == size:
            return x
        shrink = x.shape[2] > self.size and not self.dense
        return F.interpolate(x, size, mode=self.interpolation, antialias=shrink).clamp_(0, 1)
