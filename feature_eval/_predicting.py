"""The predict command."""

from dataclasses import replace

from feature_eval._shared.call import Call
from feature_eval._shared.features import Extractor
from feature_eval._shared.heads import read_head
from feature_eval._shared.opening import choose_source, open_origin
from feature_eval._shared.settings import PredictSettings
from feature_eval._shared.spreadsheet import write_csv
from simclr._interface.commands import UserError, refuse_existing, say
from simclr._interface.data import in_batches
from simclr._interface.training import choose_device, joined

_ROWS_AT_ONCE = 50_000


def predict(call: Call) -> None:
    settings, out = call.settings(PredictSettings), call.out
    if out is None:
        raise UserError("--out is empty. Give it the CSV file to write.")
    refuse_existing(out)
    head, columns = read_head(str(call.ckpts[0])), (settings.top_k, settings.all_scores)
    origin = open_origin(call, call.ckpts[0], settings.dataset)
    header = ["path", *head.task.prediction_header(*columns)]
    source = choose_source(call, settings.dataset, origin).unsplit()
    with joined(choose_device(settings.device)) as world:
        catalog = replace(source.catalog(), labels=None, targets=None, splits=None, groups=None)
        images = source.images(catalog, origin.weights.preprocessing)
        source.show(images)
        rows = images.splits.train
        extract = Extractor(origin.weights, images, world, settings.dataset.updated(cache=False))
        features = (
            batch
            for piece in in_batches(rows, _ROWS_AT_ONCE)
            for batch in extract(piece).split(1024)
        )
        cells = (
            line for batch in features for line in head.task.predictions(head(batch), *columns)
        )
        if not world.is_lead:
            list(cells)
            return
        lines = ([name, *line] for name, line in zip(images.names(rows), cells, strict=True))
        write_csv(out, header, lines)
    say(f"Wrote {len(rows):,} predictions to {out}")
