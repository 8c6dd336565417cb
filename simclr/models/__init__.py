"""Encoders: building, loading and running backbones, and the files that store them."""

from simclr.models.architecture import (
    CUSTOM,
    DEPTHS,
    SMALL,
    TIMM_PREFIX,
    Architecture,
    HeadShape,
    is_hub_name,
)
from simclr.models.backbones import build_backbone, import_timm
from simclr.models.blocks import DEFAULT_ADAPTER_RANK, Adapters, blocks_in_order
from simclr.models.downloads import HubUnreachableError
from simclr.models.encoder import (
    EmbeddedRows,
    Encoder,
    check_finite,
    embed_readable,
    embed_rows,
    inference_batch_size,
    whole_image,
)
from simclr.models.feature_maps import BlockRecorder, as_maps
from simclr.models.input_size import at_size, is_resizable, squashed
from simclr.models.inspection import (
    count_features,
    device_of,
    differences,
    in_eval_mode,
    state_of,
    with_shared_copies,
)
from simclr.models.joined import JoinedBackbone, join_features
from simclr.models.loading import adjusted, preprocessing_settings, read_saved, read_weights
from simclr.models.resampling import Preprocess
from simclr.models.weights import UNLISTED_LABELS, InitialWeights, JoinedWeights, Weights
