"""Source models, loaded strictly, each with the preprocessing that it expects."""

import hashlib
import json
import pickle
import runpy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, resolve_model_data_config
from torch import Tensor, nn

NORMALIZE = {
    "none": ((0.0,) * 3, (1.0,) * 3),
    "half": ((0.5,) * 3, (0.5,) * 3),
    "imagenet": (IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD),
}


@dataclass(frozen=True)
class Source:
    model: nn.Module
    name: str
    size: int  # the input's height
    mean: tuple[float, ...]
    std: tuple[float, ...]
    interpolation: str = "bilinear"
    crop: float = 1.0  # the share of a photograph's shorter side that is kept
    dense: bool = False  # a segmentation model, whose input keeps its aspect ratio

    def pixels(self, images: Tensor) -> Tensor:
        """uint8 (B, H, W, 3) -> the model's input, on the images' device."""
        x = images.permute(0, 3, 1, 2).contiguous() / 255
        size = self.size, round(self.size * x.shape[3] / x.shape[2]) if self.dense else self.size
        if x.shape[2:] != size:
            shrink = x.shape[2] > self.size and not self.dense
            x = F.interpolate(x, size, mode=self.interpolation, antialias=shrink).clamp_(0, 1)
        for channel, mean, std in zip(x.unbind(1), self.mean, self.std, strict=True):
            channel.sub_(mean).div_(std)
        return x

    @torch.no_grad()
    def classes(self) -> int:
        output = self.model(torch.zeros(1, 3, self.size, self.size))
        logits = getattr(output, "logits", output)
        if logits.ndim != (4 if self.dense else 2):
            wanted = "(B, classes, H, W)" if self.dense else "(B, classes)"
            raise ValueError(f"{self.name} gives {tuple(logits.shape)}, not logits {wanted}")
        return logits.shape[1]

    def describe(self) -> dict[str, Any]:
        sha = hashlib.sha256()
        for _, tensor in sorted(self.model.state_dict().items()):
            sha.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy())
        fields = {key: value for key, value in vars(self).items() if key != "model"}
        return fields | {"weights": sha.hexdigest()[:16]}


class Segmenter(nn.Module):
    """A timm ViT with a light head, which gives each patch 4 x 4 predictions."""

    def __init__(self, name: str, classes: int, pretrained: bool = False) -> None:
        super().__init__()
        encoder: Any = timm.create_model(
            name, pretrained, num_classes=0, dynamic_img_size=True, dynamic_img_pad=True
        )
        self.encoder, self.head = encoder, nn.Linear(encoder.embed_dim, 16 * classes)

    def forward(self, x: Tensor) -> Tensor:
        grid = self.encoder.patch_embed.dynamic_feat_size(x.shape[2:])
        tokens = self.encoder.forward_features(x)[:, self.encoder.num_prefix_tokens :]
        logits = F.pixel_shuffle(self.head(tokens).mT.unflatten(2, grid), 4)
        cell = self.encoder.patch_embed.patch_size[0] / 4
        return logits[
            ..., : round(x.shape[2] / cell), : round(x.shape[3] / cell)
        ]  # less the padding


def read_checkpoint(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """A file's weights, and the description that our own source training stores with them."""
    if not path.is_file():
        raise ValueError(f"there is no checkpoint at {path}")
    try:
        if path.suffix.lower() == ".safetensors":
            with safe_open(path, "pt") as file:
                return load_file(path), json.loads((file.metadata() or {}).get("ctta", "{}"))
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (
        SafetensorError,
        pickle.UnpicklingError,
        RuntimeError,
        EOFError,
        LookupError,
        OSError,
    ) as error:
        with path.open("rb") as raw:
            page = raw.read(64).lstrip().startswith(b"<")
        cause = "a web page" if page else "truncated, or holds more than tensors"
        raise ValueError(f"{path.name} is not a checkpoint: it is {cause}") from error
    if isinstance(state, dict):
        state = state.get("model", state.get("state_dict", state))
    if not isinstance(state, dict) or not all(isinstance(v, Tensor) for v in state.values()):
        raise ValueError(f"{path} holds no weights, at its top or under `model` or `state_dict`")
    return {key.removeprefix("module."): value for key, value in state.items()}, {}


def load_strictly(model: nn.Module, state: dict[str, Tensor], path: Path, name: str) -> None:
    ours, theirs = ({k: tuple(v.shape) for k, v in s.items()} for s in (model.state_dict(), state))
    if wrong := sorted(k for k in ours.keys() | theirs.keys() if ours.get(k) != theirs.get(k)):
        raise ValueError(
            f"{path} does not fit {name}: {len(wrong)} tensors differ, such as {wrong[0]} "
            f"({theirs.get(wrong[0], 'absent')} in the file, "
            f"{ours.get(wrong[0], 'absent')} in the model)"
        )
    model.load_state_dict(state)


def transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ValueError(
            "Hugging Face models need one more package: pip install transformers"
        ) from error
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def from_hub(loader: Any, name: str) -> nn.Module:
    model, report = loader.from_pretrained(name, output_loading_info=True, dtype=torch.float32)
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{name} has no trained weights for {missing[0]}")
    return model


def hub_source(model: nn.Module, name: str, dense: bool = False) -> Source:
    """Add the preprocessing that the model's image processor describes."""
    own = transformers().AutoImageProcessor.from_pretrained(name)
    side = own.size.get("shortest_edge") or own.size["height"]
    size = own.crop_size["height"] if getattr(own, "do_center_crop", False) else side
    mean, std = (own.image_mean, own.image_std) if own.do_normalize else NORMALIZE["none"]
    interpolation = "bicubic" if own.resample == 3 else "bilinear"
    return Source(model, name, size, tuple(mean), tuple(std), interpolation, size / side, dense)


def from_timm(name: str, state: dict[str, Tensor], size: int | None) -> Source:
    """Pretrained; or, given weights, empty with their class count and resolution."""
    options: dict[str, Any] = {}
    heads = getattr(timm.get_pretrained_cfg(name), "classifier", "head")
    if (head := f"{heads if isinstance(heads, str) else heads[0]}.weight") in state:
        options["num_classes"] = len(state[head])
    if {"pos_embed", "patch_embed.proj.weight"} <= state.keys():
        grid = int(state["pos_embed"].shape[1] ** 0.5)  # rounding drops the class token
        size = grid * state["patch_embed.proj.weight"].shape[-1]
    if size and timm.models.is_model_in_modules(name, ["vision_transformer", "deit"]):
        options["img_size"] = size
    model: Any = timm.create_model(name, pretrained=not state, **options)
    if not model.num_classes:
        raise ValueError(f"{name} has no trained head")
    own = resolve_model_data_config(model)
    if state:  # fine-tuning on small images is done with a plain bilinear resize
        own["interpolation"] = "bilinear"
    if not state and timm.is_model(name):  # an untagged name's weights change between releases
        name = f"{name.partition('.')[0]}.{model.pretrained_cfg['tag']}"
    size = size or own["input_size"][1]
    return Source(model, name, size, own["mean"], own["std"], own["interpolation"], own["crop_pct"])


def load(
    name: str,
    checkpoint: Path | None = None,
    size: int | None = None,
    normalize: str | None = None,
    dense: bool = False,
) -> Source:
    """`name` is a timm name, a Hugging Face id or folder, or `file.py:function`."""
    state, own = read_checkpoint(checkpoint) if checkpoint else ({}, {})
    file, _, function = name.rpartition(":")
    if own:
        name = own["name"]
        model = (
            Segmenter(name, own["classes"]) if own["dense"] else from_timm(name, state, None).model
        )
        source = Source(
            model, name, own["size"], tuple(own["mean"]), tuple(own["std"]), dense=dense
        )
    elif file.endswith(".py"):
        if not (size and normalize):
            raise ValueError(f"{name} does not describe its input: give --size and --normalize")
        if not callable(factory := runpy.run_path(file).get(function)):
            raise ValueError(f"{file} has no function {function}")
        source = Source(factory(), function, size, *NORMALIZE[normalize], dense=dense)
    elif timm.is_model(name) or name.startswith("hf-hub:"):
        if checkpoint and not normalize:
            raise ValueError(
                f"{checkpoint} does not record how its input was normalised in training: "
                "give --normalize none, half or imagenet"
            )
        try:
            source = replace(from_timm(name, state, size), dense=dense)
        except RuntimeError as error:  # timm's type for an unknown tag and for a failed download
            raise ValueError(f"cannot load {name}: {error}") from error
    elif "/" in name or Path(name).is_dir():
        task = "SemanticSegmentation" if dense else "ImageClassification"
        source = hub_source(
            from_hub(getattr(transformers(), f"AutoModelFor{task}"), name), name, dense
        )
    else:
        raise ValueError(f"{name} is not a timm name, a Hugging Face id, a folder or a file")
    if checkpoint:
        load_strictly(source.model, state, checkpoint, name)
    source.model.eval()
    mean, std = NORMALIZE[normalize] if normalize else (source.mean, source.std)
    return replace(source, mean=mean, std=std, size=size if size and dense else source.size)
