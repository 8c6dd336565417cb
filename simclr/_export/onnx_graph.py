"""ONNX: the normalisation, the backbone and any classifier, as one graph."""

import json
import logging
import warnings
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from simclr._errors import TrainingError, UserError, first_line, needs_extra
from simclr._export.predictor import Predictor
from simclr._models.weights import Weights

_ROUNDING = 1e-5  # of the sum of the sizes of an output's terms


class _Graph(nn.Module):
    def __init__(self, weights: Weights, predictor: Predictor | None) -> None:
        super().__init__()
        # In float32, since many runtimes have nothing wider.
        self.backbone, self.predictor = (
            weights.build()[0],
            predictor and deepcopy(predictor).float(),
        )
        self.mean = nn.Buffer(torch.tensor(weights.preprocessing.mean).view(-1, 1, 1))
        self.std = nn.Buffer(torch.tensor(weights.preprocessing.std).view(-1, 1, 1))

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        features: Tensor = self.backbone((images - self.mean) / self.std)
        return (features, self.predictor(features)) if self.predictor else (features,)


def write_onnx(
    weights: Weights, draft: Path, predictor: Predictor | None = None
) -> Callable[[Tensor], Tensor]:
    with needs_extra("onnx", "an ONNX export"):
        import onnxruntime
        import onnxscript  # noqa: F401 (torch's exporter needs it)
    height, width, bands = weights.preprocessing.input_shape
    outputs, metadata = ["features"], {}
    if predictor:
        outputs.append(predictor.output_name)
        metadata = {"task": predictor.task, "classes": json.dumps(predictor.classes)}
    metadata["preprocessing"] = json.dumps(weights.description()["preprocessing"])
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            program = torch.onnx.export(
                _Graph(weights, predictor).eval(),
                (torch.zeros(2, bands, height, width),),
                input_names=["images"],
                output_names=outputs,
                dynamic_shapes=({0: "batch"},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise UserError(
            f"torch cannot turn {weights.architecture} into ONNX ({first_line(error)}). "
            "Use --format safetensors."
        ) from error
    assert program
    program.model.metadata_props.update(metadata)
    draft.write_bytes(program.model_proto.SerializeToString())
    session = onnxruntime.InferenceSession(str(draft), providers=["CPUExecutionProvider"])

    def reloaded(images: Tensor) -> Tensor:
        features, *shown = map(torch.from_numpy, session.run(None, {"images": images.numpy()}))
        if predictor:
            _check(shown[0], features.double(), predictor)
        return features

    return reloaded


def _check(found: Tensor, features: Tensor, predictor: Predictor) -> None:
    weight, bias = predictor.weight.double(), predictor.bias.double()
    error = float((found - predictor(features)).abs().max())
    size = float(F.linear(features.abs(), weight.abs(), bias.abs()).max())
    if not error <= _ROUNDING * max(1.0, size):
        raise TrainingError(
            f"the onnx export's `{predictor.output_name}` is off by {error:.2g}, so it "
            "was not kept. Use feature_eval.predict."
        )
