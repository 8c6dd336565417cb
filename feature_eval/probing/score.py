"""`score_only`: scores a saved head, and fits nothing."""

from pathlib import Path
from typing import Any

from feature_eval.core.call import Call
from feature_eval.core.decision import noted_in
from feature_eval.core.eval_data import EvalData
from feature_eval.core.feature_files import open_feature_files
from feature_eval.core.features import EncoderFeatures, FeatureStore
from feature_eval.core.groups import GroupData, note_other_level
from feature_eval.core.head import Head, read_head
from feature_eval.core.inputs import choose_source, open_encoder, open_inputs
from feature_eval.core.output import print_results, save_result
from feature_eval.core.result import Result, evaluate, name_with_size
from feature_eval.core.settings import LabelSettings, LinearSettings
from simclr.engine.distributed import World
from simclr.io.console import print_notes, say
from simclr.io.errors import UserError
from simclr.io.files import unused_path
from simclr.io.run_folder import RUNS


def score_saved(
    call: Call,
    settings: LabelSettings,
    world: World,
    head: Head | None = None,
    by_group: bool = False,
) -> dict[str, Any]:
    """Scores the classifier in `--ckpt`, or its encoder with another head."""
    if len(call.ckpts) != 1:
        raise UserError("score_only takes one --ckpt. Run it once for each.")
    encoder = open_encoder(call, call.ckpts[0], settings.dataset)
    head = head or read_head(encoder.name, call.named_task(settings))
    source = choose_source(call, settings.dataset, [encoder])
    source = source if source.is_own else source.unsplit()
    inputs = open_inputs(
        [encoder], source, head.task.read_labels, world.device, head=head, may_adapt_input=False
    )
    data, weights = EvalData.open(inputs, head, purpose="score"), inputs.encoders[0].weights
    features = EncoderFeatures(weights, inputs.images, world, settings.dataset)
    features.prefetch(data.test)

    def finish() -> dict[str, Any]:
        result = _score(head, features, data, by_group)
        print_results("Saved model", [(name_with_size(encoder.name, weights), result)])
        return _save(call.out or unused_path(encoder.default_out("score")), result)

    return world.on_rank_zero(finish)


def score_file(
    call: Call, settings: LinearSettings, test: Path, head: Head | None
) -> dict[str, Any]:
    """Scores a head on a file of features."""
    if not head:
        raise UserError("score_only has nothing to score. Set head to a probe's output folder.")
    features, data = open_feature_files(None, test, type(head.task), settings.dataset, head)
    result = _score(head, features, data, settings.by_group)
    print_results("Saved head", [(head.name, result)])
    return _save(call.out or unused_path(RUNS / "eval" / "linear"), result)


def _score(head: Head, features: FeatureStore, data: EvalData, by_group: bool) -> Result:
    note_other_level(head, by_group)
    print_notes(data.notes)
    data = GroupData.over(data) if by_group else data
    outputs = head.outputs(data.examples(features, data.test))
    return noted_in(evaluate(outputs, data), head).with_details(selected={})


def _save(out: Path, result: Result) -> dict[str, Any]:
    saved = save_result(out, result)
    say(f"Results: {out}")
    return saved
