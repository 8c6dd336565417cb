"""Images: their sources, splits, views and pictures, and the cache."""

from simclr._data.cache_entries import CacheEntry
from simclr._data.choosing import open_for_training
from simclr._data.formats import open_image
from simclr._data.history import History, is_among
from simclr._data.images import ImageSet, in_batches, sample
from simclr._data.preprocessing import Pixels
from simclr._data.sources.appending import WithUnlabeled, file_of
from simclr._data.sources.arrays import JoinedReader, python_parts
from simclr._data.sources.catalog import TRAIN, Catalog
from simclr._data.sources.cells import in_class_order
from simclr._data.sources.folder import catalog_of_files
from simclr._data.sources.label_sets import SEPARATOR, LabelSets, cell_of, with_label_sets
from simclr._data.sources.opening import source_name, with_absolute_paths
from simclr._data.splits import Past, Splits, divide, hold_out
from simclr._data.views.pipeline import ViewMaker, plain_view
from simclr._monitor.pictures import thumbnails, view_grid
