"""Writes encoders in the formats that other tools load."""

from simclr.exporters.exporter import write_export
from simclr.exporters.onnx_graph import import_onnxruntime, quantize
