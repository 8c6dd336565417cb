"""From a source of images to batches of views."""

from simclr.data.auto_preprocessing import loss_notes, open_for_training, sample_facts
from simclr.data.duplicates import first_occurrence
from simclr.data.history import WORDS, History, is_among, resembles
from simclr.data.image_set import CPU, ImageSet, in_batches, overview, sample
from simclr.data.ranges import check_images
from simclr.data.splits import RecordedSplits, divide, hold_out, linked, split_units
from simclr.data.store import Decoder, NothingReadableError
from simclr.data.workers import chunk_rows, workers_for
