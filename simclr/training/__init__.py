"""A pretraining run: its command line, every `auto` rule, the loop and its monitoring."""

from simclr.training.auto import max_input_side
from simclr.training.data import record_splits
from simclr.training.guidance import Host
from simclr.training.inputs import DataSource, EncoderSource
from simclr.training.loop import pretrain_within
from simclr.training.teacher import TeacherTargets, likeness_of, read_teacher, teacher_features
from simclr.training.thumbnails import as_rgb, make_thumbnails, view_grid
from simclr.training.view_choice import Evidence, Views, lacks_orientation, unsafe_augmentations
