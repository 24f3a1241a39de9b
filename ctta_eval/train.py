"""Fine-tune a pretrained timm ViT on clean images, to have a source model for the quick presets."""

import json
import math
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from tqdm import tqdm

import data
from ctta_eval import files
from ctta_eval.models import NORMALIZE, Segmenter, Source
from moase_pp import run, use_bf16

MAX_IMAGES = 20_000  # one pass over these takes a few minutes on two cores


def source_checkpoint(
    name: str, images: data.Domain, classes: int, size: int, device: torch.device
) -> Path:
    """Train once; later calls with the same arguments find the file."""
    count, dense = min(len(images), MAX_IMAGES), images.maps is not None
    path = (
        files.home()
        / "models"
        / f"{data.digest(name, images.digest, count, classes, size)}.safetensors"
    )
    if path.exists():
        return path
    if not timm.is_model(name) or not timm.models.is_model_in_modules(name, ["vision_transformer"]):
        raise ValueError(f"source training starts from a timm ViT, which {name} is not")
    torch.manual_seed(0)
    rng = np.random.RandomState(0)
    if dense:
        model: torch.nn.Module = Segmenter(name, classes, pretrained=True)
    else:
        model = timm.create_model(name, pretrained=True, num_classes=classes, img_size=size)
    source = Source(model.to(device).train(), name, size, *NORMALIZE["half"], dense=dense)
    batch, seen = (
        (4, 2400) if dense else (50, 3000)
    )  # a small set is passed until this many are seen
    passes = min(math.ceil(seen / count), 10)
    order = np.concatenate([rng.permutation(count) for _ in range(passes)])
    parts = np.array_split(order, math.ceil(len(order) / batch))
    steps = [data.Step([images], 0 * part, part) for part in parts]
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-4, total_steps=len(steps))
    known = torch.zeros(256, dtype=torch.bool, device=device)
    batches = data.prefetch(steps, data.load, workers=2)
    for _, arrays in tqdm(
        batches, "training the source model", len(steps), leave=False, disable=None
    ):
        x, y = (torch.from_numpy(array).to(device) for array in arrays)
        if dense and rng.rand() < 0.5:
            x, y = x.flip(2), y.flip(2)
        logits = run(model, source.pixels(x), use_bf16("auto", device))
        if dense:
            y = F.interpolate(y[:, None], logits.shape[2:], mode="nearest-exact")[:, 0]
            known[y.long()] = True
        F.cross_entropy(logits, y.long(), ignore_index=data.IGNORE if dense else -1).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    if isinstance(model, Segmenter):  # it cannot know a class that it never saw
        model.head.bias.data.view(classes, -1)[~known[:classes]] -= 50
    with files.atomic(path) as part:
        described = json.dumps(source.describe() | {"classes": classes})
        save_file(model.cpu().state_dict(), part, {"ctta": described})
    return path
