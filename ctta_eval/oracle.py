"""D-Align's supervised oracle (Table 1): the one place where labels reach a model."""

import torch.nn.functional as F
from torch import Generator, Tensor

from ctta_eval.baselines.base import Config
from ctta_eval.baselines.tent import Tent
from ctta_eval.streams import IGNORE, UNLABELLED


class Oracle(Tent):
    """Tent's norm layers, trained on each batch's true labels after it has been scored."""

    Settings = Config  # type: ignore[assignment]
    labels: Tensor  # set by the run loop

    def loss(self, x: Tensor, rng: Generator) -> tuple[Tensor, Tensor, Tensor]:
        logits = scored = self.run(self.model, x)
        if dense := logits.ndim == 4:
            scored = F.interpolate(logits, self.labels.shape[1:], mode="bilinear")
        loss = F.cross_entropy(scored, self.labels, ignore_index=IGNORE if dense else UNLABELLED)
        return logits, loss, self.memory
