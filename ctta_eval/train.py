"""Fine-tune a pretrained timm ViT on clean images, to have a source model for the quick presets."""

import json
import math
from dataclasses import asdict
from pathlib import Path

import numpy as np
import safetensors.torch
import timm
import torch
import torch.nn.functional as F
from tqdm import tqdm

from ctta_eval import classes, digests, files, models, streams
from ctta_eval.preprocess import NORMALIZE, Input
from moase_pp import run, use_bf16

MAX_IMAGES = 20_000  # one pass over these takes a few minutes on two cores
MAX_PASSES = 10
SIZE = 224
RATE, WEIGHT_DECAY = 3e-4, 0.05
UNSEEN_BIAS = -50  # of a segmenter's classes that no pixel had


def source(choice: models.Choice, images: streams.Domain, device: torch.device) -> models.Source:
    """Train once; later calls find the file."""
    name, dense = choice.name or "", images.read_map is not None
    if choice.checkpoint:
        raise ValueError("--train makes the source model, so it does not go with a checkpoint")
    if not timm.is_model(name) or not timm.models.is_model_in_modules(name, ["vision_transformer"]):
        raise ValueError(f"source training starts from a timm ViT, which {name} is not")
    if not images.classes:
        raise ValueError(f"{images.name} has no labels to train on; it needs a folder a class")
    names = choice.names or (images.classes if isinstance(images.classes, tuple) else ())
    count = len(names or images.classes)
    if names != images.classes:
        (images,), _ = classes.match([images], names, count, vouched=True)
    taken = Input(choice.size or SIZE, *NORMALIZE[choice.normalize or "half"], dense=dense)
    record = {"name": name, "classes": count, "names": names} | asdict(taken)
    key = digests.of(record, images.digest(), digests.of_harness(), device.type)
    path: Path = files.home() / "models" / f"{key}.safetensors"
    with files.locked(path):
        if not path.exists():
            torch.manual_seed(0)
            if dense:
                model: torch.nn.Module = models.Segmenter(name, count, pretrained=True)
            else:
                model = timm.create_model(name, True, num_classes=count, img_size=taken.size)
            fine_tune(model.to(device).train(), images, taken, device)
            content = safetensors.torch.save(model.cpu().state_dict(), {"ctta": json.dumps(record)})
            with files.atomic(path) as part:
                part.write_bytes(content)
    return models.load(models.Choice(checkpoint=path), dense=dense)


def fine_tune(
    model: torch.nn.Module, images: streams.Domain, taken: Input, device: torch.device
) -> None:
    rng, count = np.random.RandomState(0), min(len(images), MAX_IMAGES)
    size, least = (4, 2400) if taken.dense else (50, 3000)  # a batch; images to have seen
    passes = min(math.ceil(least / count), MAX_PASSES)
    order = np.concatenate([rng.permutation(count) for _ in range(passes)])
    parts = np.array_split(order, math.ceil(len(order) / size))
    steps = [streams.Step([(images, i) for i in part]) for part in parts]
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=WEIGHT_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, RATE, total_steps=len(steps))
    seen = torch.zeros(streams.IGNORE + 1, dtype=torch.bool, device=device)
    batches = streams.load(steps, taken.fit, workers=2)
    for batch in tqdm(batches, "training the source model", len(steps), leave=False, disable=None):
        x, y = taken.batch(batch.images, device), torch.from_numpy(batch.labels).to(device)
        if taken.dense and rng.rand() < 0.5:
            x, y = x.flip(3), y.flip(2)
        logits = run(model, x, use_bf16("auto", device))
        if taken.dense:
            y = F.interpolate(y[:, None], logits.shape[2:], mode="nearest-exact")[:, 0]
            seen[y.long()] = True
        ignored = streams.IGNORE if taken.dense else streams.UNLABELLED
        F.cross_entropy(logits, y.long(), ignore_index=ignored).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    if isinstance(model, models.Segmenter):
        bias = model.head.bias.data.view(len(images.classes), -1)
        bias[~seen[: len(bias)]] += UNSEEN_BIAS
