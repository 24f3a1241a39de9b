"""CLIP as an ordinary classifier, so that every method adapts its image encoder unchanged."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ctta_eval import models

TEMPLATES = (  # WATT's (Osowiechi et al., NeurIPS 2024)
    "a photo of a {}", "itap of a {}", "a bad photo of the {}.", "a origami {}.",
    "a photo of the large {}.", "a {} in a video game.", "art of the {}.",
    "a photo of the small {}.",
)  # fmt: skip


class ZeroShot(nn.Module):
    text: Tensor  # (C, d): each class's renormalised mean embedding, times the logit scale

    @torch.no_grad()
    def __init__(
        self, clip: Any, tokenizer: Any, names: Sequence[str], templates: Sequence[str]
    ) -> None:
        super().__init__()
        if any("{}" not in template for template in templates):
            raise ValueError("every template needs {} where the class name goes")
        self.encoder, self.projection = clip.vision_model, clip.visual_projection
        rows = []
        for name in names:
            prompts = [template.replace("{}", name) for template in templates]
            tokens = tokenizer(prompts, padding=True, truncation=True, return_tensors="pt")
            embeddings = clip.text_projection(clip.text_model(**tokens).pooler_output)
            rows.append(F.normalize(embeddings).mean(0))
        self.register_buffer("text", clip.logit_scale.exp() * F.normalize(torch.stack(rows)))

    def forward(self, x: Tensor) -> Tensor:
        features = self.projection(self.encoder(x).pooler_output)
        # Logits near 25 differ by less than bf16 shows.
        with torch.autocast(x.device.type, enabled=False):
            return F.linear(F.normalize(features.float()), self.text)


def load(name: str, names: Sequence[str], templates: Sequence[str]) -> models.Source:
    library = models.hugging_face()
    clip = models.from_hub(library.CLIPModel, name)
    model = ZeroShot(clip.model, library.AutoTokenizer.from_pretrained(name), names, templates)
    return models.checked(models.Source(model, name, clip.input, tuple(names)))
