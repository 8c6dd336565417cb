"""Encoders, the runs that they come from, and the files that hold them."""

from simclr._export.predictor import read_predictor
from simclr._fingerprints import fingerprint
from simclr._models.architecture import OWN, SMALL, Architecture, is_hub_name
from simclr._models.backbones import build_backbone
from simclr._models.encoder import Encoder, batch_for
from simclr._models.frozen import Frozen
from simclr._models.joined import side_by_side
from simclr._models.loading import adjusted, joined_names, locate, read_content, read_weights
from simclr._models.network import count_features, device_of, in_eval_mode
from simclr._models.state import differences, state_of
from simclr._models.weights import Start, Weights
from simclr._monitor.neighbours import nearest, votes
from simclr._origin import Origin, Source
from simclr._runs.folder import MODEL, RUNS, RunFolder
from simclr._runs.logs import read_metrics
from simclr._tensor_files import FORMAT, check_version, is_ours, load_tensors, save_tensors
