"""Source models, each with the preprocessing and the class names that it records."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_model_data_config
from torch import Tensor, nn
lazy import transformers

from ctta_eval import checkpoints, classes, digests, terminal, user_code
from ctta_eval.preprocess import NORMALIZE, Input
from moase_pp import run


@dataclass(frozen=True)
class Choice:
    """A model as it was asked for. What is left out comes from the model."""

    name: str | None = None  # a timm name, a Hugging Face id or folder, or file.py:function
    checkpoint: Path | None = None
    size: int | None = None
    normalize: str | None = None
    names: tuple[str, ...] = ()  # of its classes

    def over(self, default: Choice) -> Choice:
        return replace(default, **{key: value for key, value in vars(self).items() if value})


@dataclass(frozen=True)
class Source:
    model: nn.Module
    name: str
    input: Input
    names: tuple[str, ...] = ()  # of its classes, if it records them
    classes: int = 0
    from_file: bool = False  # the weights are a checkpoint's, not the named model's own
    code: frozenset[str] = frozenset()  # a user's files

    def describe(self) -> dict[str, Any]:
        kinds = {type(m) for m in self.model.modules() if __package__ not in type(m).__module__}
        code = digests.of_code(self.code | user_code.files_of(kinds))
        structure = digests.of(code, digests.of_all(attributes(self.model)), self.names)
        weights = weights_digest(self.model.state_dict())
        return {"name": self.name, "weights": weights, "code": structure} | asdict(self.input)


def raw(tensor: Tensor) -> Any:
    return tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()


def weights_digest(state: dict[str, Tensor]) -> str:
    return digests.of_all(raw(tensor) for _, tensor in sorted(state.items()))


def attributes(model: nn.Module) -> Iterator[object]:
    """What shapes the output besides weights and code: layers, settings and unsaved tensors."""
    for module in model.modules():
        yield type(module).__qualname__
        for key, value in sorted((vars(module) | module._buffers).items()):
            if isinstance(value, Tensor):
                yield from (key, raw(value))
            elif is_plain(value):
                yield key, value


def is_plain(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(is_plain, value.items() if isinstance(value, dict) else value))
    return isinstance(value, bool | int | float | str)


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
        height, width = (round(length / cell) for length in x.shape[2:])
        return logits[..., :height, :width]  # less the padding


def hugging_face() -> Any:
    terminal.require("transformers", "Hugging Face models")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def from_hub(loader: Any, name: str) -> Source:
    """With the preprocessing that the model's image processor describes."""
    model, report = loader.from_pretrained(name, output_loading_info=True, dtype=torch.float32)
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{name} has no trained weights for {missing[0]}")
    own = transformers.AutoImageProcessor.from_pretrained(name)
    side = own.size.get("shortest_edge") or own.size["height"]
    size = own.crop_size["height"] if getattr(own, "do_center_crop", False) else side
    mean, std = (own.image_mean, own.image_std) if own.do_normalize else NORMALIZE["none"]
    interpolation = "bicubic" if own.resample == 3 else "bilinear"
    crop = getattr(own, "crop_pct", None) or size / side
    return Source(model, name, Input(size, (*mean,), (*std,), interpolation, crop))


def from_timm(name: str, state: dict[str, Tensor]) -> Source:
    """Pretrained; or, given weights, empty with their class count and resolution."""
    options: dict[str, Any] = {}
    heads = getattr(timm.get_pretrained_cfg(name), "classifier", "head")
    if (head := f"{heads if isinstance(heads, str) else heads[0]}.weight") in state:
        options["num_classes"] = len(state[head])
    if {"pos_embed", "patch_embed.proj.weight"} <= state.keys():
        grid = int(state["pos_embed"].shape[1] ** 0.5)  # rounding drops the class token
        options["img_size"] = grid * state["patch_embed.proj.weight"].shape[-1]
    model: Any = timm.create_model(name, pretrained=not state, **options)
    if not model.num_classes:
        raise ValueError(f"{name} has no trained head")
    own = resolve_model_data_config(model)
    size = options.get("img_size", own["input_size"][1])
    # Fine-tuning on small images is done with a plain bilinear resize.
    interpolation = "bilinear" if state else own["interpolation"]
    taken = Input(size, own["mean"], own["std"], interpolation, own["crop_pct"])
    if timm.is_model(name):  # an untagged name's pretrained weights change between releases
        name = name.partition(".")[0] + ("" if state else f".{model.pretrained_cfg['tag']}")
    subset = None if state else infer_imagenet_subset(model)
    return Source(model, name, taken, (*ImageNetInfo(subset).label_names(),) if subset else ())


def recorded_names(model: nn.Module) -> Sequence[str]:
    """As timm and Hugging Face keep them, or a list `model.classes`."""
    names = (
        getattr(model, "classes", None)
        or getattr(model, "pretrained_cfg", {}).get("label_names")
        or getattr(getattr(model, "config", None), "id2label", ())
    )
    if isinstance(names, dict):
        names = [names[key] for key in sorted(names, key=int)]
    if not isinstance(names, list | tuple) or all(re.match(r"LABEL_\d", str(n)) for n in names):
        return ()
    # Hubs spell ImageNet's classes in words, each hub a little differently.
    words = classes.imagenet()
    pairs = zip(names, words.values(), strict=False)
    agree = sum(classes.plain(str(name)).split(",")[0] in classes.plain(w) for name, w in pairs)
    return list(words) if len(names) == len(words) and agree > 0.99 * len(words) else names


def load(choice: Choice, default: Choice | None = None, dense: bool = False) -> Source:
    """The `default` fills in what is left out, unless the checkpoint describes itself."""
    state, own = checkpoints.read(choice.checkpoint) if choice.checkpoint else ({}, {})
    if default and "name" not in own:
        # A preset's size is for models that take any; a classifier's weights fix its own.
        flexible = dense or ".py:" in (choice.name or "")
        choice = choice.over(default if flexible else replace(default, size=None))
    name = choice.name or own.get("name", "")
    if "name" in own:  # trained here
        if name.partition(".")[0] != own["name"].partition(".")[0]:
            raise ValueError(f"{choice.checkpoint} holds a {own['name']}, not a {name}")
        model = Segmenter(name, own["classes"]) if own["dense"] else from_timm(name, state).model
        source = Source(model, name, Input(own["size"], (*own["mean"],), (*own["std"],)))
    elif ".py:" in name:
        if not (choice.size and choice.normalize):
            raise ValueError(f"{name} does not describe its input: give --size and --normalize")
        factory, code = user_code.load(name)
        torch.manual_seed(0)  # so that whatever it leaves random is the same in every command
        if not isinstance(model := factory(), nn.Module):
            raise ValueError(f"{name} returns a {type(model).__name__}, not a torch module")
        stated = Input(choice.size, *NORMALIZE[choice.normalize])
        source = Source(model, name.rpartition(":")[2], stated, code=frozenset(code))
    elif timm.is_model(name) or name.startswith("hf-hub:"):
        if state and not choice.normalize:
            raise ValueError(
                f"{choice.checkpoint} does not record how its input was normalised in training: "
                "give --normalize none, half or imagenet"
            )
        try:
            source = from_timm(name, state)
        except RuntimeError as error:  # timm's type for an unknown tag and for a failed download
            raise ValueError(f"cannot load {name}: {error}") from error
    elif "/" in name or Path(name).is_dir():
        library = hugging_face()
        segmenter = library.AutoModelForSemanticSegmentation
        source = from_hub(segmenter if dense else library.AutoModelForImageClassification, name)
    else:
        raise ValueError(f"{name} is not a timm name, a Hugging Face id, a folder or a file")
    if choice.checkpoint:
        checkpoints.load_strictly(source.model, state, choice.checkpoint, name)
    names = choice.names or own.get("names") or recorded_names(source.model) or source.names
    mean, std = NORMALIZE.get(choice.normalize or "", (source.input.mean, source.input.std))
    size = choice.size or source.input.size
    if size != source.input.size and hasattr(source.model, "set_input_size"):
        source.model.set_input_size(img_size=(size, size))  # type: ignore[operator]
    taken = replace(source.input, size=size, mean=mean, std=std, dense=dense)
    return checked(replace(source, input=taken, names=(*map(str, names),), from_file=bool(state)))


@torch.no_grad()
def checked(source: Source) -> Source:
    """With its class count, once it has given sound logits."""
    name, size, dense = source.name, source.input.size, source.input.dense
    for key, weight in source.model.eval().cpu().named_parameters():
        if not weight.isfinite().all():
            raise ValueError(f"{name} has NaN or infinite weights, first in {key}")
    try:
        logits = run(source.model, torch.zeros(1, 3, size, size), bf16=False)
    except (RuntimeError, AssertionError, ValueError) as error:
        raise ValueError(f"{name} fails on an image of {size} px: {error}") from error
    if logits.ndim != (4 if dense else 2):
        wanted = "(B, classes, H, W)" if dense else "(B, classes)"
        raise ValueError(f"{name} gives {tuple(logits.shape)}, not logits {wanted}")
    if len(source.names) not in (0, count := logits.shape[1]):
        raise ValueError(f"{name} has {count} classes, but {len(source.names)} names for them")
    return replace(source, classes=count)
