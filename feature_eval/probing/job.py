"""Opens what `linear` and `knn` probe and saves their results, or scores a saved head."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from torch.utils.tensorboard import SummaryWriter

from feature_eval.core import output
from feature_eval.core.call import Call
from feature_eval.core.classifier import Classifier
from feature_eval.core.decision import score_head
from feature_eval.core.eval_data import EvalData
from feature_eval.core.feature_files import open_feature_files
from feature_eval.core.features import EncoderFeatures, FeatureStore
from feature_eval.core.groups import GroupData, note_other_level
from feature_eval.core.head import Head, read_head
from feature_eval.core.inputs import (
    Inputs,
    choose_source,
    encoder_with_data,
    frozen_world,
    labels_for,
    open_encoder,
    open_inputs,
)
from feature_eval.core.result import name_with_size
from feature_eval.core.settings import LabelSettings, LinearSettings, ProbeSettings
from feature_eval.core.tasks import TASKS
from feature_eval.probing.baselines import Baseline, baseline_features
from feature_eval.probing.protocol import Probe
from feature_eval.probing.run_differences import differing_settings, print_differing_settings
from simclr.data import History
from simclr.engine import World
from simclr.io.console import print_notes, say
from simclr.io.errors import UserError
from simclr.io.files import unused_path
from simclr.io.run_folder import MODEL, RUNS, RunFolder
from simclr.io.tensor_files import save_tensors
from simclr.models import at_size


@contextmanager
def probe_world(call: Call, settings: ProbeSettings, *more_files: str) -> Iterator[World]:
    """Sets up the device and the processes, and refuses an `--out` that already has results."""
    files = (output.RESULTS, MODEL, "splits.json", "confusion.png", *more_files)
    with frozen_world(call, settings) as world:
        world.on_rank_zero(lambda: output.check_out(call.out, files))
        yield world


@dataclass(frozen=True)
class ProbeJob:
    """The labelled data of a probe, with either its encoders or the features from its files."""

    call: Call
    settings: ProbeSettings
    world: World
    data: EvalData
    inputs: Inputs | None = None
    file_features: FeatureStore | None = None
    head_history: History | None = None  # of an initial head, whose labels folds must not hold out

    @classmethod
    def open(
        cls, call: Call, settings: ProbeSettings, world: World, head: Head | None = None
    ) -> Self:
        """Opens the feature files, or the encoders on the data of the first one that has any.

        `head` is a saved head that the fit starts from.
        """
        task, dataset = TASKS[settings.task], settings.dataset
        # A fit that converges forgets where it started, and so forgets that head's labels.
        stays_near_head = isinstance(settings, LinearSettings) and not settings.converges
        if call.test_features:
            features, data = open_feature_files(
                call.train_features, call.test_features, task, dataset, head, stays_near_head
            )
            print_notes(data.notes)
            return cls(call, settings, world, data, file_features=features)
        encoders = [open_encoder(call, ckpt, dataset) for ckpt in call.ckpts]
        source = replace(choose_source(call, dataset, encoders, head), keeps_own_size=not head)
        if sides := settings.input_sizes:
            encoders = [
                replace(each, weights=at_size(each.weights, (side, side), dataset))
                for each in encoders
                for side in sides
            ]
        labels = labels_for(settings.task, source.settings)
        inputs = open_inputs(encoders, source, labels, world.device, head=head)
        data = EvalData.open(inputs, task, purpose="evaluate")
        print_notes(data.notes)
        history = head.history if head and stays_near_head else None
        return cls(call, settings, world, data, inputs, head_history=history)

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
            baselines = baseline_features(features) if settings.baselines else {}
            if settings.by_group:
                baselines.pop("pixels", None)  # the pixels of whole slides would fill memory
                data = GroupData.over(data)
            yield features, data, baselines

    def new_folders(self, command: str) -> list[Path]:
        """The output folder, or for several encoders a numbered folder in it for each."""
        encoders, default = [], RUNS / "eval" / command
        if self.inputs:
            encoders = self.inputs.encoders
            default = encoder_with_data(encoders).default_out(command)
        out = self.call.out or unused_path(default)
        folders = [out / str(x + 1) for x in range(len(encoders))] if len(encoders) > 1 else [out]
        for folder in folders:
            output.check_out(folder, [output.RESULTS])
        return folders

    def report(self, title: str, probes: Sequence[Probe], folders: list[Path]) -> dict[str, Any]:
        """Prints the table of scores, saves each probe, and returns the content of results.json."""
        names = [str(self.call.train_features)]
        if self.inputs:
            names = [name_with_size(each.name, each.weights) for each in self.inputs.encoders]
        results = [(name, probe.result) for name, probe in zip(names, probes, strict=True)]
        output.print_results(title, results)
        saved = [self._save(at, probes[at], folder) for at, folder in enumerate(folders)]
        if self.inputs and len(saved) > 1:
            print_differing_settings(differences := differing_settings(self.inputs.encoders))
            say(f"Results: {folders[0].parent}")
            comparison = {"comparison": saved, "differing_settings": differences}
            return output.write_results_json(folders[0].parent, comparison)
        selected = ", ".join(
            f"{name} {value if isinstance(value, str) else format(value, 'g')}"
            for name, value in saved[0]["selected"].items()
        )
        say(f"Used {selected} (picked on: {saved[0]['selected_on']}). Results: {folders[0]}")
        return saved[0]

    def _save(self, index: int, probe: Probe, folder: Path) -> dict[str, Any]:
        result = probe.result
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
        saved = output.save_result(folder, result)
        with SummaryWriter(str(folder)) as board:
            for name, step, value in probe.curves:
                board.add_scalar(name, value, step)
        return saved


def score_saved(
    call: Call, settings: LabelSettings, world: World, head: Head | None = None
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
    by_group = isinstance(settings, LinearSettings) and settings.by_group
    note_other_level(head, by_group)
    features.prefetch(data.test)
    data = GroupData.over(data) if by_group else data

    def score() -> dict[str, Any]:
        result = score_head(head, features, data).with_details(selected={})
        output.print_results(title, [(name, result)])
        saved = output.save_result(call.out or unused_path(default_out), result)
        say(f"Results: {saved['out']}")
        return saved

    return world.on_rank_zero(score)
