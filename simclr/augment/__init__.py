"""Augmentation: parameters are drawn first, then applied to a whole batch."""

from simclr.augment.views import PairedViews, eval_view
