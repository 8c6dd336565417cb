"""Exports the preprocessing, the backbone and any head as one ONNX graph, and quantises it."""

import json
import logging
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from math import prod
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from simclr.io.errors import TrainingError, UserError, first_line, needs_extra
from simclr.models.resampling import Preprocess
from simclr.models.weights import JoinedWeights, Weights

# The fields of Preprocessing in which joined encoders may differ.
_RESAMPLING = (
    *("input_shape", "stored_size", "center_crop", "resize_like", "crop_mode", "interpolation"),
    *("squash_above", "draft_side", "mean", "std"),
)


class _Graph(nn.Module):
    """Maps images [N, C, H, W] in [0, 1] to `features`, and then to the outputs of the head."""

    def __init__(self, weights: Weights, head: nn.Module | None) -> None:
        super().__init__()
        self.backbone, self.head = weights.build()[0], head
        self.preprocessing = weights.preprocessing
        is_joined = isinstance(weights, JoinedWeights)  # whose backbone does its own preprocessing
        self.preprocess = nn.Identity() if is_joined else Preprocess(weights.preprocessing)
        bands, count = self.preprocessing.bands, self.preprocessing.input_shape[2]
        # Grey and colour encoders both accept grey and colour images, as they do from files.
        self.bands = bands or ((1, 2, 3) if count in (1, 3) else None)
        self.example_bands = max(3, *self.bands) if self.bands else count

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        features = self.backbone(self.preprocess(self._pick_bands(images)))
        return {"features": features, **(self.head(features) if self.head else {})}

    def _pick_bands(self, images: Tensor) -> Tensor:
        if not self.bands:
            return images
        index, present = torch.tensor(self.bands) - 1, torch.tensor(images.shape[1])
        if not self.preprocessing.bands:  # an out-of-range index rejects other channel counts
            index = torch.where(present == 3, index, present)
        if len(self.bands) == 3 >= max(self.bands):
            index = torch.where(present == 1, 0, index)
        return images.index_select(1, index)


def import_onnxruntime() -> Any:
    """Imports onnxruntime with its telemetry off."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it is read as the library starts
    with needs_extra("onnx", "an ONNX export"):
        import onnxruntime
    onnxruntime.disable_telemetry_events()  # in case it was already imported, and for Windows
    return onnxruntime


def write_onnx(
    weights: Weights, path: Path, head: nn.Module | None, metadata: Mapping[str, str]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Writes the graph, then yields (onnxruntime's, PyTorch's) features for two image sizes."""
    runtime, graph = import_onnxruntime(), _Graph(weights, head).eval()
    program = _traced(graph, weights)
    stated = {"preprocessing": json.dumps(_stated_preprocessing(weights)), **metadata}
    program.model.metadata_props.update(stated, sources=json.dumps(weights.licences))
    program.save(path)  # weights that are too large for one file go beside it, in NAME.data
    del program

    session = runtime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    generator = torch.Generator().manual_seed(0)
    for count, height, width in ((1, 23, 41), (3, 307, 257)):
        images = torch.rand(count, graph.example_bands, height, width, generator=generator)
        outputs = map(torch.from_numpy, session.run(None, {"images": images.numpy()}))
        found = dict(zip(names, outputs, strict=True))
        yield found["features"], graph(images)["features"]
        for name, expected in (head(found["features"]) if head else {}).items():
            if not torch.allclose(found[name], expected, rtol=1e-9, atol=1e-4):
                raise TrainingError(
                    f"the onnx export's `{name}` differs from the source's, so it was not kept. "
                    "Use feature_eval.predict."
                )


@contextmanager
def _quietly() -> Iterator[None]:
    """Hides the advice of torch's exporter and of onnxruntime, which does not apply here."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _traced(graph: _Graph, weights: Weights) -> Any:
    with needs_extra("onnx", "an ONNX export"):
        import onnxscript  # noqa: F401 (torch's exporter needs it)
    example = torch.zeros(2, graph.example_bands, 37, 41)
    free = {0: "batch", 2: "height", 3: "width"} | ({1: "bands"} if graph.bands else {})
    try:
        with _quietly():
            program: Any = torch.onnx.export(
                graph,
                (example,),
                input_names=["images"],
                output_names=list(graph(example)),
                dynamic_shapes=(free,),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise UserError(
            f"torch cannot turn {weights.architecture} into ONNX ({first_line(error)}). "
            "Use --format safetensors."
        ) from error
    # PyTorch stores a stack trace, with local paths, in every node.
    noted = [program.model, *program.model.functions.values()]
    for inner in program.model.graphs():
        noted += [inner, *inner.inputs, *inner.initializers.values(), *inner]
        noted += [value for node in inner for value in node.outputs]
    for part in noted:
        part.metadata_props.clear()
        part.doc_string = None
    return program


def _stated_preprocessing(weights: Weights) -> dict[str, Any]:
    """The graph's preprocessing, for its metadata. Joined encoders list theirs under `parts`."""
    applied = weights.preprocessing
    if applied.stored_size or not applied.resize_like:  # then the library's resizing is not used
        applied = replace(applied, resize_like=None, crop_mode="center", interpolation="bilinear")
    stated = asdict(applied)
    if not isinstance(weights, JoinedWeights):
        return stated
    reading = {key: value for key, value in stated.items() if key not in _RESAMPLING}
    return reading | {"parts": [_stated_preprocessing(part) for part in weights.parts]}


def quantize(path: Path, images: Sequence[np.ndarray], fraction: float) -> None:
    """Quantises, in place, the largest layers that together hold this fraction of the weights.

    Convolutions are calibrated on these images, each [1, C, H, W]. Matrix products are quantised
    dynamically instead, because a transformer's activations have outliers.
    """
    import_onnxruntime()
    import onnx
    from onnxruntime import quantization

    if path.with_name(f"{path.name}.data").exists():
        raise UserError("--int8 takes models of up to 2 GB. Distil this one first.")
    model = onnx.load(path)
    metadata = {each.key: each.value for each in model.metadata_props}
    nodes = list(_large_nodes(model.graph, fraction))
    del model.graph.value_info[:]  # torch's shapes disagree with those that the tools infer
    onnx.save(model, path)
    convolutions = [node.name for node in nodes if node.op_type == "Conv"]
    products = [node.name for node in nodes if node.op_type == "MatMul"]
    # Without VNNI, sums of products of full 8-bit numbers overflow.
    options: dict[str, Any] = {"per_channel": True, "reduce_range": True}
    with _quietly():
        if convolutions:
            feeds = ({"images": image} for image in images)
            quantization.quantize_static(
                *(path, path, SimpleNamespace(get_next=lambda: next(feeds, None))),
                op_types_to_quantize=["Conv"],
                nodes_to_quantize=convolutions,
                activation_type=quantization.QuantType.QUInt8,
                **options,
            )
        if products:
            quantization.quantize_dynamic(
                path, path, ["MatMul"], nodes_to_quantize=products, **options
            )
    model = onnx.load(path)
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, path)


def _large_nodes(graph: Any, fraction: float) -> Iterator[Any]:
    """The largest layers that `features` depends on, up to this fraction of their weights."""
    needed, layers = {"features"}, []
    sizes = {each.name: prod(each.dims) for each in graph.initializer}
    for node in reversed(graph.node):
        if needed & set(node.output):
            needed |= set(node.input)
            if node.op_type in ("Conv", "MatMul") and node.input[1] in sizes:
                layers.append((sizes[node.input[1]], node))
    left = fraction * sum(size for size, _ in layers)
    for size, node in sorted(layers, key=lambda layer: -layer[0]):
        if left > 0:
            yield node
        left -= size
