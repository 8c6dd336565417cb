"""What a pretraining run prints: its plan at the start, and its result at the end."""

from simclr.config.schema import DEFAULT_STUDENT
from simclr.data.image_set import ImageSet
from simclr.engine.distributed import World
from simclr.engine.planning import because, training_rows
from simclr.ingest.dispatch import source_name
from simclr.io.console import table
from simclr.training import auto
from simclr.training.plan import Plan

_SUMMARY_PHRASES = {
    "train_loss": ": loss {:.3f}",
    "chance_loss": " (chance is {:.3f})",
    "teacher_similarity": ", similarity to the teacher {:.2f}",
    "validation_loss": ", validation loss {:.3f}",
    "validation_chance_loss": " (chance is {:.3f})",
    "knn_top1": ", validation kNN {:.1f}%",
}


def describe(plan: Plan, world: World) -> str:
    """The plan as a table, with the reason for each value that `auto` chose."""
    length_rule = auto.describe_default_length(world.device, plan.settings.precision)
    rows = [
        *_data_rows(plan),
        *_guidance_rows(plan),
        ("views", _views(plan)),
        ("model", _model(plan, world)),
        ("head", str(plan.network.head_shape)),
        ("exports", _exports(plan)),
        *training_rows(plan.settings, plan.given, len(plan.data.train), world, length_rule),
    ]
    return f"Plan\n{table(rows)}"


def summary(values: dict[str, float]) -> str:
    """The last logged values, as the end of a sentence."""
    phrases = _SUMMARY_PHRASES.items()
    text = "".join(phrase.format(values[name]) for name, phrase in phrases if name in values)
    return text.replace("loss", "contrastive loss") if "contrastive_loss" in values else text


def _data_rows(plan: Plan) -> list[tuple[str, str]]:
    data, images = plan.data, plan.data.images
    classes = f"{len(images.classes):,} classes" if images.classes else "no classes"
    decoding = "streamed" if images.store.pixels is None else "decoded once"
    splits = f"{len(data.train):,} training, {len(data.valid):,} validation"
    if count := len(images.splits.test):
        origin = "made from the training images, " if len(images.splits.made_test) else ""
        splits += f", {count:,} test ({origin}left out)"
    reason = "for those weights" if plan.settings.fine_tune_from else "from the images and device"
    chosen = because(plan.given.dataset.input_shape, reason)
    return [
        ("data", f"{source_name(data.settings)}: {classes}, {decoding}"),
        ("splits", splits),
        ("input", f"{images.preprocessing}{_value_ranges(images)}{chosen}"),
    ]


def _guidance_rows(plan: Plan) -> list[tuple[str, str]]:
    settings, guidance, rows = plan.settings, plan.guidance, []
    if teacher := guidance.teacher:
        side = f" at {settings.teacher_side} px" if settings.teacher_side != "auto" else ""
        text = (
            f"{settings.teacher}{side} has embedded {len(teacher.rows):,} of the training images, "
            f"in {teacher.seconds:.0f} s"
        )
        rows.append(("teacher", text + because(plan.given.teacher_images, "suits the length")))
    if count := len(guidance.labelled):
        others = len(plan.data.train) - count
        rows.append(
            ("labels", f"{count:,} are trained on, and {others:,} images get pseudo-labels")
        )
    if settings.is_guided and "augment" not in settings.own_parts:
        judge = "labels" if count else "teacher"
        rows.append(("augment", f"{_augmentations(plan)}  (measured on the {judge}, unless set)"))
    return rows


def _augmentations(plan: Plan) -> str:
    augment = plan.settings.augment
    used = {
        "crops of {:.0%} to {:.0%}".format(*augment.crop_scale): augment.crop_scale[0] < 1,
        "mirrors": augment.flip_probability,
        "vertical flips": augment.vertical_flip_probability,
        "quarter turns": augment.quarter_turns,
        f"colour jitter of strength {plan.settings.dataset.s:g}": augment.jitter_probability,
    }
    return ", ".join(name for name, is_used in used.items() if is_used) or "none"


def _value_ranges(images: ImageSet) -> str:
    depths, preprocessing = set(images.store.facts["depth"].tolist()), images.preprocessing
    ranges = {1: ("16-bit", preprocessing.uint16_range), 2: ("float", preprocessing.float_range)}
    return "".join(
        f"; {name} values from {low:g} to {high:g}"
        for depth, (name, (low, high)) in ranges.items()
        if depth in depths
    )


def _exports(plan: Plan) -> str:
    if formats := plan.network.architecture.stock_formats:
        return ", ".join([*formats, "safetensors", "onnx"])
    hint = "" if plan.settings.loss.dense_weight else "; see --config backbone"
    return f"only safetensors and onnx, since other tools have no such network{hint}"


def _views(plan: Plan) -> str:
    settings, own = plan.settings, plan.settings.own_parts
    views = " and ".join("{} of {} x {}".format(each.count, *each.size) for each in plan.views)
    loss = "your own loss" if "loss" in own else f"temperature {settings.loss.temperature}"
    if "method" in own:
        loss = f"for your method {settings.method_name}"
    if settings.loss.positives == "labels":
        loss += ", with a class's images as positives"
    if settings.loss.dense_weight:
        loss += ", also between places"
    if "augment" in own:
        return f"{views} by your own augment, {loss}"
    reason = because(plan.given.augment.view_scale, "suits this backbone and length")
    return f"{views}, {loss}{reason}"


def _model(plan: Plan, world: World) -> str:
    settings, weights = plan.settings, list(plan.network.backbone.parameters())
    text = f"{plan.network.architecture}, {sum(w.numel() for w in weights) / 1e6:.1f}M weights"
    if settings.model.train_blocks != "all":
        text += f", {sum(w.numel() for w in weights if w.requires_grad) / 1e6:.1f}M of them trained"
    reason = "a stock ResNet for CUDA" if world.device.type == "cuda" else "sized for this device"
    if settings.fine_tune_from:
        text, reason = f"{text}; from {settings.fine_tune_from}", "as in those weights"
        if not plan.given.fine_tune_from and settings.fine_tune_from == DEFAULT_STUDENT:
            reason = "a pretrained student; model.base_model=resnet_small starts from scratch"
    if settings.start_share:
        text += f", which makes up {settings.start_share:.0%} of the result"
    if "model" in settings.own_parts:
        return text
    return text + because(plan.given.model.base_model, reason)
