"""List the images that are most worth labelling, as a CSV file to fill in, with a contact sheet."""

import sys
from collections.abc import Sequence

from feature_eval.core.call import Call, encoder_parser, run_call
from simclr.io.command import CKPT_HELP
from simclr.io.console import command, notice, say, some
from simclr.io.errors import UserError


def main(argv: Sequence[str] | None = None) -> int:
    parser = encoder_parser("pick", __doc__, f"{CKPT_HELP}; or a classifier's folder")
    parser.add_argument("--out", required=True, metavar="FILE.csv")
    return run_call(parser, _pick, argv)


def _pick(call: Call) -> None:
    from feature_eval.analysis.picking import (
        as_files,
        candidate_pool,
        pick_by_kmeans,
        random_test_split,
        sheet_paths,
        write_sheets,
    )
    from feature_eval.core.claim import claim_output
    from feature_eval.core.head import head_beside
    from feature_eval.core.inputs import frozen_world, open_inputs, open_with_source
    from feature_eval.core.output import csv_path
    from feature_eval.core.settings import PickSettings
    from simclr.features import EncoderFeatures
    from simclr.ingest import source_name
    from simclr.io.files import refuse_existing, write_csv
    from simclr.manifest import TEST, TRAIN

    settings, out = call.settings(PickSettings), csv_path(call.out)
    copies = out.with_name(f"{out.stem}_images")
    with frozen_world(call, settings) as world, claim_output(out, world) as output:
        for path in (*sheet_paths(out, settings.count), copies):
            refuse_existing(path)
        encoder, source = open_with_source(call, settings.dataset)
        head = head_beside(encoder.weights.origin)
        inputs = open_inputs(
            [encoder], source, lambda x: x, world.device, head=head, may_adapt_input=not head
        )
        images, (rows, is_labelled) = inputs.images, candidate_pool(inputs, bool(head))
        if not (available := int((~is_labelled).sum())):
            raise UserError(
                f"every image of {source_name(source.settings)} is already labelled, or is held "
                "out for validation or testing. Give unlabelled images as --data. If its folders "
                "or labels are not the classes that you want, set dataset.labels=none."
            )
        if (count := min(settings.count, available)) < settings.count:
            notice(
                f"count is {settings.count:,}, but only {count:,} distinct images are unlabelled"
            )
        n_test = int(settings.test_share * count)
        test, is_free = random_test_split(images, rows, is_labelled, n_test, settings.seed)
        rows, is_labelled = rows[is_free], is_labelled[is_free]
        count = min(count - len(test), int((~is_labelled).sum()))
        store = EncoderFeatures(inputs.encoders[0].weights, images, world, settings.dataset)
        features = store.embed(rows)

        def write() -> None:
            train = rows[pick_by_kmeans(features, is_labelled, head, count, settings.seed)].tolist()
            files = as_files(images, train + test, copies, output)
            write_sheets(output, files, images, source)
            columns = {"path": files, "label": [""] * len(files)}
            if groups := images.manifest.groups:  # so that later splits keep each group whole
                columns["group"] = [groups[row] for row in train + test]
            columns["split"] = [TRAIN] * count + [TEST] * len(test)
            write_csv(output.add(out), list(columns), zip(*columns.values(), strict=True))
            output.finish()

        world.on_rank_zero(write)

    how = "by uncertainty and diversity" if head and head.task.classes else "to cover the clusters"
    tested = f", and {len(test):,} at random for testing" if test else ""
    say(f"Picked {count:,} of {available:,} images {how}{tested}: {out}")
    say(f"Contact sheet: {some(sheet_paths(out, count + len(test)))}")
    # The next fit takes the lists that the classifier was fitted on, and the new one.
    stored, data = encoder.weights.settings, list[object]([out])
    if head:
        data[:0] = stored.get("dataset.source", "EARLIER"), *stored.get("dataset.more_sources", ())
    if source.settings.source and not (head and source.is_own):
        data += ["--unlabeled", source.settings.source]
    fit = command("python", "-m", "feature_eval.fit", "--data", *data, "--ckpt", encoder.name)
    say(f"Fill in the labels, then run: {fit}")


if __name__ == "__main__":
    sys.exit(main())
