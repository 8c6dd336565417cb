"""The linear head that a probe, a fine-tune or a fit stores beside its encoder."""

import json
import os
from collections.abc import Callable
from pathlib import Path

from torch import Tensor, nn
from torch.nn import functional as F

from simclr._config.layers import Layer, load_settings
from simclr._config.schema import CommonSettings
from simclr._console import notice, say, some
from simclr._errors import UserError
from simclr._export.exporter import write_export
from simclr._models.encoder import Encoder
from simclr._models.loading import adjusted, joined_names, read_weights
from simclr._models.weights import read_tensor_file
from simclr._tensor_files import is_simclr_file

# By task: the name of what a user sees of the head's outputs, and how they become that.
_SHOWN: dict[str, tuple[str, Callable[[Tensor], Tensor]]] = {
    "classification": ("probabilities", lambda outputs: outputs.softmax(dim=1)),
    "multilabel": ("probabilities", lambda outputs: outputs.sigmoid()),
    "regression": ("value", lambda outputs: outputs),
}


class Predictor(nn.Module):
    """From features [N, D] to what `predict` shows. A model of groups takes them for one group."""

    def __init__(
        self, task: str, classes: list[str], weight: Tensor, bias: Tensor, query: Tensor | None
    ) -> None:
        super().__init__()
        self.task, self.classes, (name, self._shown) = task, classes, _SHOWN[task]
        self.output_name = name if query is None else f"group_{name}"
        self.weight, self.bias = nn.Buffer(weight), nn.Buffer(bias)
        self.query = None if query is None else nn.Buffer(query)

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        features = features.double()
        outputs = F.linear(features, self.weight.to(features), self.bias.to(features))
        if self.query is not None:
            attention = F.linear(features, self.query.to(features)).softmax(dim=0)
            outputs = (attention * outputs).sum(dim=0, keepdim=True)
        shown = self._shown(outputs)
        return {self.output_name: shown if self.task == "regression" else shown.float()}


def read_predictor(origin: str) -> Predictor | None:
    """`origin` is that of some weights. None unless it is one file of ours, with such a head."""
    content = read_tensor_file(Path(origin)) if Path(origin).is_file() else {}
    if not (is_simclr_file(content) and (found := content.get("predictor"))):
        return None
    if found["task"] not in _SHOWN:
        raise UserError(f"{origin} has a head for task={found['task']}. Upgrade simclr.")
    query = content.get("pooling", {}).get("query")
    return Predictor(found["task"], found["classes"], found["weight"], found["bias"], query)


def export(
    ckpt: str | os.PathLike[str] | Encoder, form: str, out: str | os.PathLike[str], layer: Layer
) -> None:
    weights = adjusted(read_weights(ckpt), load_settings(CommonSettings, [layer]).dataset)
    head = _predictor_for(weights.origin, form, isinstance(ckpt, Encoder))
    metadata = {"task": head.task, "classes": json.dumps(head.classes)} if head else {}
    write_export(weights, form, Path(out).expanduser(), head, metadata)
    if head:
        classes = f", of {some(head.classes, 10)}" if head.classes else ""
        say(f"Its outputs are `features` and `{head.output_name}`{classes}.")


def _predictor_for(origin: str, form: str, is_loaded: bool) -> Predictor | None:
    """The classifier that goes into the export. One that does not is named."""
    names = joined_names(origin)
    for name in names:
        if not (predictor := read_predictor(name)):
            continue
        if form != "onnx" or is_loaded or len(names) > 1:
            notice(
                f"the classifier in {name} is left out, and this is its encoder alone. To keep it, "
                "give that path by itself, with --format onnx"
            )
            continue
        if predictor.query is not None:
            notice(
                f"{name} was fitted on whole groups, so the export takes each batch for the "
                "images of one group, and gives one row of scores for it"
            )
        return predictor
    return None
