"""Says what a run will do, and why `auto` chose as it did."""

from simclr._config.schema import PretrainSettings
from simclr._console import table
from simclr._data.images import ImageSet
from simclr._data.sources.opening import source_name
from simclr._engine.planning import because, training_rows
from simclr._engine.world import World
from simclr._pretraining.plan import Plan


def describe(plan: Plan, given: PretrainSettings, world: World) -> str:
    rows = [
        *_data_rows(plan, given),
        ("views", _views(plan, given)),
        ("model", _model(plan, given, world)),
        ("head", str(plan.network._head_shape)),
        *training_rows(plan.settings, given, len(plan.data.train), world),
    ]
    return f"Plan\n{table(rows)}"


def _data_rows(plan: Plan, given: PretrainSettings) -> list[tuple[str, str]]:
    data, images = plan.data, plan.data.images
    classes = f"{len(images.classes):,} classes" if images.classes else "no classes"
    place = "streamed" if images.store.pixels is None else "decoded once"
    splits = f"{len(data.train):,} training, {len(data.valid):,} validation"
    if count := len(images.splits.test):
        made = "made from the training images, " * bool(len(images.splits.made_test))
        splits += f", {count:,} test ({made}left out)"
    reason = "for those weights" if plan.settings.fine_tune_from else "from the images and device"
    chosen = because(given.dataset.input_shape, reason)
    return [
        ("data", f"{source_name(data.settings)}: {classes}, {place}"),
        ("splits", splits),
        ("input", f"{images.preprocessing}{_scales(images)}{chosen}"),
    ]


def _scales(images: ImageSet) -> str:
    depths, preprocessing = set(images.store.facts["depth"].tolist()), images.preprocessing
    ranges = {1: ("16-bit", preprocessing.uint16_range), 2: ("float", preprocessing.float_range)}
    return "".join(
        f"; {name} values from {low:g} to {high:g}"
        for depth, (name, (low, high)) in ranges.items()
        if depth in depths
    )


def _views(plan: Plan, given: PretrainSettings) -> str:
    own, (height, width) = plan.settings.own_parts, plan.views.size
    loss = "your own loss" if "loss" in own else f"temperature {plan.settings.loss.temperature}"
    loss += ", with a class's images as positives" * plan.method.uses_labels
    views = f"{plan.views.count} of {height} x {width}"
    if plan.replaying:
        views += f", each trained on about {plan.replaying.passes} times"
    if "augment" in own:
        return f"{views} by your own augment, {loss}"
    return f"{views}, {loss}{because(given.augment.view_scale, 'suits this backbone and length')}"


def _model(plan: Plan, given: PretrainSettings, world: World) -> str:
    settings, weights = plan.settings, list(plan.network.backbone.parameters())
    text = f"{plan.network._architecture}, {sum(w.numel() for w in weights) / 1e6:.1f}M weights"
    if settings.model.train_blocks != "all":
        text += f", {sum(w.numel() for w in weights if w.requires_grad) / 1e6:.1f}M of them trained"
    reason = "sized for a CPU" if world.device.type == "cpu" else "a stock ResNet for a GPU"
    if settings.fine_tune_from:
        text, reason = f"{text}; from {settings.fine_tune_from}", "as in those weights"
    return text if plan.method.is_callers else text + because(given.model.base_model, reason)
