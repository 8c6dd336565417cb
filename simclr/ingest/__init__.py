"""From paths to a Manifest: a reader for each kind of source, and all inference rules."""

from simclr.ingest.arrays import JoinedReader, python_parts
from simclr.ingest.dispatch import source_name, with_absolute_paths
from simclr.ingest.files import IMAGE_SUFFIXES, manifest_of_files
from simclr.ingest.labels import refuse_label_sets, with_label_sets
from simclr.ingest.merging import WithUnlabeled
