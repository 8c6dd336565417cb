"""Trains an encoder's adapters with a cosine head, and merges them into the encoder."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from feature_eval.core.eval_data import EvalData
from feature_eval.core.tasks.kinds import Classification
from feature_eval.core.tasks.task import Task
from feature_eval.search.job import FitJob
from feature_eval.train.feeds import LightFeed
from feature_eval.train.supervised import BackboneWithHead, Supervised
from feature_eval.train.training import Defaults, TrainingSet, build_training
from simclr.config.schema import ResolvedTraining, TrainingSettings
from simclr.data import History, in_batches
from simclr.engine import Request, Run, locked_run_dir, with_precision
from simclr.io.run_folder import ENCODER, RunFolder
from simclr.io.tensor_files import FORMAT, save_tensors
from simclr.models import DEFAULT_ADAPTER_RANK, Weights, read_weights

BATCH = 16
HEAD_INIT_IMAGES = 256  # the head is initialised from this many, or from two of each class
_LOGIT_SCALE, _REGRESSION_SCALE = 16.0, 4.0  # of the cosine head
_LABEL_SMOOTHING = 0.1
_MIN_LABELLED_FRACTION = 0.3  # of a batch. The other images have pseudo-labels


def train_adapters(
    job: FitJob,
    start: Weights,
    data: EvalData,
    pseudo_labelled: np.ndarray,
    seconds: float,
    learning_rate: float,
    folder: Path,
) -> Weights:
    """Trains on the rows `data.train` and `pseudo_labelled`, or resumes the run in the folder."""
    if RunFolder(folder).encoder.exists():
        return read_weights(folder)
    world, task, seed, images = job.world, data.task, job.settings.seed, job.inputs.images
    feed = LightFeed(job.inputs, start.preprocessing, job.views, world.device)
    scale = task.target_scale(data.targets[data.train])
    targets = task.as_tensor(data.targets, scale)
    rows, probabilities = np.concatenate([data.train, pseudo_labelled]), None
    if len(pseudo_labelled):
        labelled = max(_MIN_LABELLED_FRACTION, len(data.train) / len(rows))
        counts = np.array([len(data.train), len(pseudo_labelled)])
        probabilities = np.repeat([labelled, 1 - labelled] / counts, counts)
    fingerprints = {"training images": (len(rows), images.fingerprint(rows))}
    examples = TrainingSet(feed, rows, targets, fingerprints, probabilities)

    cosine_scale = _LOGIT_SCALE if task.classes else _REGRESSION_SCALE
    network = BackboneWithHead(
        start, task.width, seed, rank=DEFAULT_ADAPTER_RANK, cosine_scale=cosine_scale
    )
    network.eval().to(world.device).omit_backbone_from_checkpoints()
    first = data.at_most(data.train, max(HEAD_INIT_IMAGES, 2 * task.width), seed)
    _initialise_head(network, feed, first, targets[first], task)
    smooth = partial(F.cross_entropy, label_smoothing=_LABEL_SMOOTHING)
    method = Supervised(network, task, scale, smooth if isinstance(task, Classification) else None)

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
    request = Request(given, (), folder, folder, folder.exists())
    with locked_run_dir(request, ENCODER, world) as run_dir:
        settings = with_precision(run_dir.settings, world).updated(micro_batch_size=BATCH)
        defaults = Defaults(BATCH, learning_rate, epochs=float)
        training = build_training(
            ResolvedTraining, settings, defaults, method, examples, lambda: FORMAT, world
        )
        with Run(training, run_dir, world) as run:
            run.train()
        unlabelled = History(pretrained_on=np.unique(images.contents(pseudo_labelled)))
        history = start.history | data.history_of(data.train) | unlabelled
        save_tensors(network.to_weights(start, history).to_content(), run_dir.folder.encoder)
    return read_weights(folder)


@torch.no_grad()
def _initialise_head(
    network: BackboneWithHead, feed: LightFeed, rows: np.ndarray, targets: Tensor, task: Task
) -> None:
    """Points each output's weights at the mean direction of its images, which saves many steps."""
    batches = feed.plain(in_batches(rows, BATCH))
    features = torch.cat([network.backbone(batch).float().cpu() for batch in batches])
    columns = F.one_hot(targets, task.width) if isinstance(task, Classification) else targets
    columns = columns.view(len(rows), -1).float()
    directions = (columns - columns.mean(dim=0)).T @ F.normalize(features - features.mean(dim=0))
    network.centre.copy_(features.mean(dim=0))
    network.head.weight.copy_(F.normalize(directions + 1e-6))
    network.head.bias.copy_(task.guess(targets)[0])
