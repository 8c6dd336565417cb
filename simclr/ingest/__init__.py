"""From paths to a Manifest: a reader for each kind of source, and all inference rules."""

from simclr.ingest.arrays import JoinedReader, is_column, is_table, python_parts, values_of
from simclr.ingest.dispatch import list_images, source_name, with_absolute_paths
from simclr.ingest.files import IMAGE_SUFFIXES, holds_image, manifest_of_files
from simclr.ingest.labels import refuse_label_sets, with_label_sets
from simclr.ingest.merging import WithUnlabeled
