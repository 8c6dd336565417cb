"""Quantises the large layers of an ONNX file's encoders to int8, with onnxruntime's tools."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from math import prod
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from simclr.exporters.onnx_graph import import_onnxruntime
from simclr.io.errors import UserError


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
    logging.disable(logging.WARNING)  # onnxruntime's advice on preprocessing does not apply
    try:
        with warnings.catch_warnings(action="ignore"):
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
    finally:
        logging.disable(logging.NOTSET)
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
