"""The predict command."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from feature_eval._shared.call import Call
from feature_eval._shared.features import Extractor
from feature_eval._shared.heads import read_head
from feature_eval._shared.origin import Origin, Source
from feature_eval._shared.settings import PredictSettings
from feature_eval._shared.spreadsheet import write_csv
from simclr._console import say
from simclr._engine.devices import choose_device
from simclr._engine.world import joined
from simclr._errors import UserError
from simclr._files import refuse_existing


def predict(call: Call) -> None:
    settings, out = call.settings(PredictSettings), call.out
    if out is None:
        raise UserError("--out is empty. Give it the CSV file to write.")
    refuse_existing(out)
    head, origin = read_head(call.ckpts[0]), Origin.open(call.ckpts[0], settings.dataset)
    classes = head.classes or []
    if not classes and (settings.top_k > 1 or settings.all_scores):
        raise UserError(f"{origin.name} regresses a value. Drop top_k and all_scores.")
    source = Source.choose(call, settings.dataset, origin).unsplit()
    with joined(choose_device(settings.device)) as world:
        catalog = replace(source.catalog(), labels=None, targets=None, splits=None, groups=None)
        images = source.images(catalog, origin.weights.preprocessing)
        rows = images.splits.train
        features = Extractor(origin.weights, images, world, cached=False).stream(rows)
        cells = (line for batch in features for line in _cells(head(batch), classes, settings))
        if not world.is_lead:
            list(cells)
            return
        lines = ([name, *line] for name, line in zip(images.names(rows), cells, strict=True))
        write_csv(out, _header(classes, settings), lines)
    say(f"Wrote {len(rows):,} predictions to {out}")


def _header(classes: list[str], settings: PredictSettings) -> list[str]:
    if not classes:
        return ["path", "value"]
    header = ["path", "class", "confidence"]
    for place in range(2, min(settings.top_k, len(classes)) + 1):
        header += [f"class_{place}", f"confidence_{place}"]
    return header + [f"score_{name}" for name in classes if settings.all_scores]


def _cells(outputs: Tensor, classes: list[str], settings: PredictSettings) -> Iterator[list[Any]]:
    if not classes:
        yield from ([float(f"{value:.7g}")] for value in outputs.flatten().tolist())
        return
    ranked = outputs.topk(min(settings.top_k, len(classes))).indices.tolist()
    for labels, chances in zip(
        ranked, np.round(outputs.double().softmax(1).numpy(), 6), strict=True
    ):
        likeliest = [cell for label in labels for cell in (classes[label], float(chances[label]))]
        yield likeliest + (chances.tolist() if settings.all_scores else [])
