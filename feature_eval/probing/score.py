"""`score_only=true`: scores a saved head without fitting anything."""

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
from feature_eval.core.result import evaluate, name_with_size
from feature_eval.core.settings import LabelSettings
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
    """Scores the classifier in `--ckpt`, or `head` on that encoder or on a file of features."""
    features: FeatureStore
    if call.test_features:
        if not head:
            raise UserError("score_only has nothing to score. Set head to a probe's output folder.")
        kind = type(head.task)
        features, data = open_feature_files(None, call.test_features, kind, settings.dataset, head)
        title, name, default_out = "Saved head", head.name, RUNS / "eval" / "linear"
    else:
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
        title, name = "Saved model", name_with_size(encoder.name, weights)
        default_out = encoder.default_out("score")
    print_notes(data.notes)
    note_other_level(head, by_group)
    features.prefetch(data.test)
    data = GroupData.over(data) if by_group else data

    def score() -> dict[str, Any]:
        outputs = head.outputs(data.examples(features, data.test))
        result = noted_in(evaluate(outputs, data), head).with_details(selected={})
        print_results(title, [(name, result)])
        saved = save_result(call.out or unused_path(default_out), result)
        say(f"Results: {saved['out']}")
        return saved

    return world.on_rank_zero(score)
