"""One run that trains an encoder's adapters on labels, and merges them into it."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from feature_eval.core.eval_data import EvalData
from feature_eval.core.tasks.classification import Classification
from feature_eval.search.job import FitJob
from feature_eval.train.light_views import LightViews, training_of
from feature_eval.train.supervised import Supervised
from simclr.config.schema import ResolvedTraining, TrainingSettings
from simclr.data.history import History
from simclr.data.image_set import in_batches
from simclr.engine import planning
from simclr.engine.batches import Batches, Sampler
from simclr.engine.resume import Request, locked_run_dir
from simclr.engine.run import Run
from simclr.io.run_folder import ENCODER, RunFolder
from simclr.io.tensor_files import FORMAT, save_tensors
from simclr.models.adapters import USUAL_RANK, Adapters
from simclr.models.loading import read_weights
from simclr.models.weights import Weights
from simclr.randomness import seeded

BATCH = 16
_SCALE, _VALUE_SCALE = 16.0, 4.0  # of a cosine, as a logit and as a standardised number
_SMOOTHING = 0.1
FIRST_IMAGES = 256  # or two a class, for the head to start from
_LABELS_SHARE = 0.3  # the least of a batch, beside the guesses


class _AdaptedNetwork(nn.Module):
    """Adapters and a cosine head. The backbone is no submodule: it stays in eval mode, unsaved."""

    centre: Tensor

    def __init__(self, backbone: nn.Module, width: int, outputs: int, example: Tensor) -> None:
        super().__init__()
        self.adapters, self._embed = Adapters(backbone, USUAL_RANK, example), partial(backbone)
        self.head, self.scale = nn.Linear(width, outputs), _SCALE
        self.register_buffer("centre", torch.zeros(width))

    def forward(self, images: Tensor) -> Tensor:
        directions = F.normalize(self._embed(images).float() - self.centre)
        return F.linear(self.scale * directions, F.normalize(self.head.weight), self.head.bias)

    @torch.no_grad()
    def start_head(self, features: Tensor, data: EvalData, targets: Tensor) -> None:
        """Points each output to where its images lie, so that no early step is spent on it."""
        task = data.task
        marks = F.one_hot(targets, task.width) if isinstance(task, Classification) else targets
        marks = marks.view(len(features), -1).float()
        self.centre.copy_(features.mean(dim=0))
        towards = (marks - marks.mean(dim=0)).T @ F.normalize(features - features.mean(dim=0))
        self.head.weight.copy_(F.normalize(towards + 1e-6))
        self.head.bias.copy_(task.guess(targets)[0])


def train_adapters(
    job: FitJob,
    start: Weights,
    data: EvalData,
    guessed: np.ndarray,
    seconds: float,
    rate: float,
    folder: Path,
) -> Weights:
    """Trains on `data.train` and on the `guessed` rows, and resumes any run in the folder."""
    if RunFolder(folder).encoder.exists():
        return read_weights(folder)
    world, task, seed = job.world, data.task, job.settings.seed
    given = TrainingSettings(
        **job.settings.model_dump(include={"device", "precision", "seed"}),
        epochs=None,
        max_minutes=seconds / 60,
        warmup_epochs="8%",
        optimizer="adam",
        weight_decay=0.01,
        clip_grad_norm=1.0,
        log_every_n_steps=5,
        checkpoint_every_n_minutes=0.5,
        compile=False,
    )
    views = LightViews(job.inputs, start.preprocessing, can_turn=job.views != "photos")
    backbone, width = start.build()
    backbone.eval().to(world.device)
    example = start.example_for(backbone)[:1]
    with seeded(seed):
        network = _AdaptedNetwork(backbone, width, task.width, example).to(world.device)
    network.scale = _SCALE if task.classes else _VALUE_SCALE
    scale = task.target_scale(data.targets[data.train])
    targets = task.as_tensor(data.targets, scale)
    first = data.at_most(data.train, max(FIRST_IMAGES, 2 * task.width), seed)
    with torch.no_grad():
        batches = views.plain(in_batches(first, BATCH), world.device)
        features = torch.cat([backbone(batch).float().cpu() for batch in batches])
    network.start_head(features, data, targets[first])

    rows = np.concatenate([data.train, guessed])
    labels_share = max(_LABELS_SHARE, len(data.train) / len(rows))
    shares = [labels_share / len(data.train), (1 - labels_share) / max(1, len(guessed))]
    chances = np.repeat(shares, [len(data.train), len(guessed)]) if len(guessed) else None
    smooth = partial(F.cross_entropy, label_smoothing=_SMOOTHING)
    method = Supervised(network, task, scale, smooth if isinstance(task, Classification) else None)
    request = Request(given, (), folder, folder, folder.exists())
    with locked_run_dir(request, ENCODER, world) as run_dir:
        batch = min(BATCH, len(rows))
        wanted = planning.with_precision(run_dir.settings, world).updated(micro_batch_size=batch)
        work = planning.Workload(network, example, len(rows), batch, rate, float)
        settings = planning.resolve(ResolvedTraining, wanted, work, world)
        feed = Batches(
            Sampler(rows, batch, seed, chances), partial(views.load, device=world.device), targets
        )
        seen = {"training images": (len(rows), job.inputs.images.fingerprint(rows))}
        training = training_of(method, feed, views, settings, world, seen, lambda: FORMAT)
        with Run(training, run_dir, world) as run:
            run.train()
        unlabelled = History(pretrained_on=np.unique(job.inputs.images.contents(guessed)))
        merged = {key: x.cpu() for key, x in network.adapters.merged_into(backbone).items()}
        history = start.history | data.history_of(data.train) | unlabelled
        tuned = replace(
            start, backbone=merged, history=history, start=None, head={}, head_shape=None
        )
        tuned = replace(tuned, kind=start.kind.after_training())
        save_tensors(tuned.to_content(), run_dir.folder.encoder)
    return read_weights(folder)
