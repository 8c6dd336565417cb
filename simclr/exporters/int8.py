"""Rounds the large weights of an ONNX file's encoders to 8 bits, with onnxruntime's own tools."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from simclr.exporters.onnx_graph import import_onnxruntime
from simclr.io.errors import UserError


class _Batches:
    """Images, as onnxruntime's calibration asks for them."""

    def __init__(self, images: Sequence[np.ndarray]) -> None:
        self._feeds = iter({"images": image} for image in images)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


def quantize(path: Path, images: Sequence[np.ndarray], share: float) -> None:
    """Rewrites the file, rounding the largest layers that hold this share of the weights.

    Convolutions get their ranges from these images, [1, C, H, W] each.
    A transformer's activations have outliers, so its products find their ranges as they run.
    """
    import_onnxruntime()
    import onnx
    from onnxruntime import quantization

    if path.with_name(f"{path.name}.data").exists():
        raise UserError("--int8 takes models of up to 2 GB. Distil this one first.")
    model = onnx.load(path)
    metadata, nodes = (
        {x.key: x.value for x in model.metadata_props},
        list(_large_nodes(model.graph, share)),
    )
    del model.graph.value_info[:]  # torch's shapes disagree with those that the tools infer
    onnx.save(model, path)
    convolutions = [node.name for node in nodes if node.op_type == "Conv"]
    products = [node.name for node in nodes if node.op_type == "MatMul"]
    # Without VNNI, sums of products of full 8-bit numbers overflow.
    options: dict[str, Any] = {"per_channel": True, "reduce_range": True}
    logging.disable(logging.WARNING)  # its advice on preprocessing does not apply
    try:
        with warnings.catch_warnings(action="ignore"):
            if convolutions:
                options_of_static = {"activation_type": quantization.QuantType.QUInt8}
                quantization.quantize_static(
                    *(path, path, _Batches(images)),
                    op_types_to_quantize=["Conv"],
                    nodes_to_quantize=convolutions,
                    **options | options_of_static,
                )
            if products:
                quantization.quantize_dynamic(
                    path, path, ["MatMul"], nodes_to_quantize=products, **options
                )
    finally:
        logging.disable(logging.NOTSET)
    model = onnx.load(path)
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, path)


def _large_nodes(graph: Any, share: float) -> Iterator[Any]:
    """The layers that hold a share of the weights on the way to `features`, the largest first."""
    needed, layers = {"features"}, []
    sizes = {each.name: prod(each.dims) for each in graph.initializer}
    for node in reversed(graph.node):
        if needed & set(node.output):
            needed |= set(node.input)
            if node.op_type in ("Conv", "MatMul") and node.input[1] in sizes:
                layers.append((sizes[node.input[1]], node))
    left = share * sum(size for size, _ in layers)
    for size, node in sorted(layers, key=lambda layer: -layer[0]):
        if left > 0:
            yield node
        left -= size
