"""The linear head that a probe, a fine-tune or a fit stores beside its encoder."""

from collections.abc import Callable
from pathlib import Path

from torch import Tensor, nn
from torch.nn import functional as F

from simclr._errors import UserError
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

    def forward(self, features: Tensor) -> Tensor:
        outputs = F.linear(features, self.weight.to(features), self.bias.to(features))
        if self.query is not None:
            attention = F.linear(features, self.query.to(features)).softmax(dim=0)
            outputs = (attention * outputs).sum(dim=0, keepdim=True)
        return self._shown(outputs)


def read_predictor(origin: str) -> Predictor | None:
    """`origin` is that of some weights. None unless it is one file of ours, with such a head."""
    content = read_tensor_file(Path(origin)) if Path(origin).is_file() else {}
    if not (is_simclr_file(content) and (found := content.get("predictor"))):
        return None
    if found["task"] not in _SHOWN:
        raise UserError(f"{origin} has a head for task={found['task']}. Upgrade simclr.")
    query = content.get("pooling", {}).get("query")
    return Predictor(found["task"], found["classes"], found["weight"], found["bias"], query)
