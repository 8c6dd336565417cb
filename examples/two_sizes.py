"""SimCLR with views of two sizes, or multi-crop: python examples/two_sizes.py FOLDER STEPS"""

import sys

import simclr


class TwoSizes(simclr.SimCLR):
    """Adds four small close-ups to the usual views. All views of an image are positives."""

    def view_transforms(self, views):
        half = [side // 2 for side in views.size]
        return [views, views.replace(size=half, views=4, crop_scale=(0.05, 0.3))]


if __name__ == "__main__":
    simclr.pretrain(data=sys.argv[1], max_steps=int(sys.argv[2]), method=TwoSizes, out="runs/sizes")
