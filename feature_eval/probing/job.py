"""Opens what `linear` and `knn` probe and saves their results, or scores a saved head."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard.summary import scalar

from feature_eval.core.call import Call
from feature_eval.core.claim import Output, claim_output
from feature_eval.core.classifier import Classifier
from feature_eval.core.decision import score_head
from feature_eval.core.eval_data import EvalData
from feature_eval.core.feature_files import open_feature_files
from feature_eval.core.groups import GroupData, note_other_level
from feature_eval.core.head import Head, read_head
from feature_eval.core.inputs import (
    Inputs,
    choose_source,
    encoder_with_data,
    labels_for,
    open_encoder,
    open_inputs,
)
from feature_eval.core.output import (
    CONFUSION,
    RESULTS,
    print_how_to_predict,
    print_results,
    save_result,
    write_results_json,
)
from feature_eval.core.result import name_with_size
from feature_eval.core.settings import LabelSettings, LinearSettings, ProbeSettings
from feature_eval.core.tasks import TASKS
from feature_eval.probing.baselines import Baseline, baseline_features, teacher_baseline
from feature_eval.probing.protocol import Probe
from feature_eval.probing.run_differences import differing_settings, print_differing_settings
from simclr.data import History
from simclr.engine import World
from simclr.features import EncoderFeatures, FeatureStore
from simclr.io.console import print_notes, say
from simclr.io.errors import UserError
from simclr.io.files import atomic, refuse_existing
from simclr.io.run_folder import MODEL, RUNS, RunFolder
from simclr.io.tensor_files import save_tensors
from simclr.models import at_size

_EVENTS = "events.out.tfevents.probe"
PROBE_FILES = (RESULTS, MODEL, "splits.json", CONFUSION, _EVENTS)


@dataclass(frozen=True)
class ProbeJob:
    """The labelled data of a probe, with either its encoders or the features from its files."""

    call: Call
    settings: ProbeSettings
    world: World
    output: Output
    folders: list[Path]  # the output folder, or for several encoders a numbered one in it for each
    data: EvalData
    inputs: Inputs | None = None  # the encoders and their images, unless feature files are given
    file_features: FeatureStore | None = None
    head_history: History | None = None  # the labelled images that the initial head was fitted on

    @classmethod
    def open(
        cls,
        call: Call,
        settings: ProbeSettings,
        world: World,
        output: Output,
        head: Head | None = None,
    ) -> Self:
        """Opens the feature files, or the encoders on the data of the first one that has any.

        `head` is a saved head that the fit starts from.
        """
        task, dataset = TASKS[settings.task], settings.dataset
        command = "linear" if isinstance(settings, LinearSettings) else "knn"
        # A solver that stops early keeps some of what the initial head learnt. That head's training
        # images must then stay out of the validation folds, whose scores they would inflate.
        stops_early = isinstance(settings, LinearSettings) and not settings.converges
        if call.test_features:
            out = output.or_default(RUNS / "eval" / command)
            features, data = open_feature_files(
                call.train_features, call.test_features, task, dataset, head, stops_early
            )
            print_notes(data.notes)
            return cls(call, settings, world, output, [out], data, file_features=features)
        encoders = [open_encoder(call, ckpt, dataset) for ckpt in call.ckpts]
        source = replace(choose_source(call, dataset, encoders, head), keeps_own_size=not head)
        if sides := settings.input_sizes:
            encoders = [
                replace(each, weights=at_size(each.weights, (side, side), dataset))
                for each in encoders
                for side in sides
            ]
        folders = [out := output.or_default(encoder_with_data(encoders).default_out(command))]
        if len(encoders) > 1:
            folders = [out / str(number + 1) for number in range(len(encoders))]
            for path in (folder / name for folder in folders for name in PROBE_FILES):
                refuse_existing(path)
        labels = labels_for(settings.task, source.settings)
        inputs = open_inputs(encoders, source, labels, world.device, head=head)
        data = EvalData.open(inputs, task, purpose="evaluate")
        print_notes(data.notes)
        history = head.history if head and stops_early else None
        return cls(call, settings, world, output, folders, data, inputs, head_history=history)

    def feature_sets(self) -> Iterator[tuple[FeatureStore, EvalData, dict[str, Baseline]]]:
        """Yields each encoder's features, data and baselines. Images are embedded on demand."""
        settings, world = self.settings, self.world
        if not self.inputs:
            assert self.file_features
            data = GroupData.over(self.data) if settings.by_group else self.data
            yield self.file_features, data, {}
            return
        for encoder in self.inputs.encoders:
            weights, images = encoder.weights, self.inputs.images_for(encoder)
            data = self.data.for_encoder(weights.history | (self.head_history or History()))
            features = EncoderFeatures(weights, images, world, settings.dataset)
            baselines = {}
            if settings.baselines:
                baselines = teacher_baseline(features) | baseline_features(features)
            if settings.by_group:
                baselines.pop("pixels", None)  # the pixels of whole slides would fill memory
                data = GroupData.over(data)
            yield features, data, baselines

    def report(self, title: str, probes: Sequence[Probe]) -> dict[str, Any]:
        """Prints the table of scores, saves each probe, and returns the content of results.json."""
        names = [str(self.call.train_features)]
        if self.inputs:
            names = [name_with_size(each.name, each.weights) for each in self.inputs.encoders]
        results = [(name, probe.result) for name, probe in zip(names, probes, strict=True)]
        print_results(title, results)
        saved = [self._save(at, probes[at], folder) for at, folder in enumerate(self.folders)]
        out = self.output.path
        if self.inputs and len(saved) > 1:
            differences = differing_settings(self.inputs.encoders)
            self.output.add(out / RESULTS)
            both = write_results_json(out, {"comparison": saved, "differing_settings": differences})
            self.output.finish()
            print_differing_settings(differences)
            say(f"Results: {out}")
            return both
        self.output.finish()
        selected = ", ".join(
            f"{name} {value if isinstance(value, str) else format(value, 'g')}"
            for name, value in saved[0]["selected"].items()
        )
        say(f"Used {selected} (picked on: {saved[0]['selected_on']}). Results: {out}")
        if self.inputs and probes[0].head and not self.inputs.encoders[0].weights.is_custom:
            print_how_to_predict(out, *(["level=group"] if self.settings.by_group else []))
        return saved[0]

    def _save(self, index: int, probe: Probe, folder: Path) -> dict[str, Any]:
        result = probe.result
        for name in PROBE_FILES:
            self.output.add(folder / name)
        if self.inputs:
            encoder, images = self.inputs.encoders[index], self.inputs.images
            RunFolder(folder).record_splits(images.names(images.splits.made_test), [])
            if probe.head:
                weights = self.inputs.source.recorded_in(encoder.weights)
                Classifier(weights, probe.head, probe.novelty).save(folder)
            shape = encoder.weights.preprocessing.input_shape
            result = result.with_details(ckpt=encoder.name, input_shape=[*shape])
        elif probe.head:
            save_tensors(probe.head.to_content(), RunFolder(folder).model)
        # A SummaryWriter would meet a full disk in a thread of its own, and leave half a file.
        with atomic(folder / _EVENTS) as draft, draft.open("wb") as file:
            for name, step, value in probe.curves:
                event = Event(wall_time=time.time(), step=step, summary=scalar(name, value))
                RecordWriter(file).write(event.SerializeToString())
        return save_result(folder, result)


def score_saved(
    call: Call, settings: LabelSettings, world: World, head: Head | None = None
) -> dict[str, Any]:
    """Scores the classifier in `--ckpt`, or `head` on that encoder or on a file of features."""
    with claim_output(call.out, world, files=[RESULTS, CONFUSION]) as output:
        return _score_saved(call, settings, world, output, head)


def _score_saved(
    call: Call, settings: LabelSettings, world: World, output: Output, head: Head | None
) -> dict[str, Any]:
    features: FeatureStore
    if call.test_features:
        if not head:
            raise UserError("score_only has nothing to score. Set head to a probe's output folder.")
        out, kind = output.or_default(RUNS / "eval" / "linear"), type(head.task)
        features, data = open_feature_files(None, call.test_features, kind, settings.dataset, head)
        title, name = "Saved head", head.name
    else:
        if len(call.ckpts) != 1:
            raise UserError("score_only takes one --ckpt. Run it once for each.")
        encoder = open_encoder(call, call.ckpts[0], settings.dataset)
        head = head or read_head(encoder.name, call.named_task(settings))
        out = output.or_default(encoder.default_out("score"))
        source = choose_source(call, settings.dataset, [encoder])
        source = source if source.is_own else source.unsplit()
        inputs = open_inputs(
            [encoder], source, head.task.read_labels, world.device, head=head, may_adapt_input=False
        )
        data, weights = EvalData.open(inputs, head, purpose="score"), inputs.encoders[0].weights
        features = EncoderFeatures(weights, inputs.images, world, settings.dataset)
        title, name = "Saved model", name_with_size(encoder.name, weights)
    print_notes(data.notes)
    by_group = isinstance(settings, LinearSettings) and settings.by_group
    note_other_level(head, by_group)
    features.prefetch(data.test)
    data = GroupData.over(data) if by_group else data

    def score() -> dict[str, Any]:
        result = score_head(head, features, data).with_details(selected={})
        print_results(title, [(name, result)])
        output.add(out / CONFUSION)
        saved = save_result(out, result)
        output.finish()
        say(f"Results: {out}")
        return saved

    return world.on_rank_zero(score)
