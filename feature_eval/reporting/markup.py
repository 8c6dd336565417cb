"""Pieces of HTML. Every function here escapes the text that it is given."""

import base64
import io
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageOps

from feature_eval.core.output import save_figure
from simclr.data.image_set import ImageSet
from simclr.training.thumbnails import thumbnails

_TILE = 128


class Html(str):
    """Text that is already safe."""


def tag(name: str, /, *children: str, **attributes: str) -> Html:
    pairs = "".join(f' {key.rstrip("_")}="{escape(value)}"' for key, value in attributes.items())
    inside = "".join(child if isinstance(child, Html) else escape(child) for child in children)
    return Html(f"<{name}{pairs}>" + ("" if name in ("img", "meta") else f"{inside}</{name}>\n"))


def section(name: str, title: str, explanation: str, *content: str) -> Html:
    return tag("section", tag("h2", title), tag("p", explanation), *content, id=name)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Html:
    lines = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    whole = tag("table", tag("tr", *(tag("th", cell) for cell in header)), *lines)
    return tag("div", whole, class_="wide")


def chart(figure: Figure, description: str) -> Html:
    file = io.BytesIO()
    save_figure(figure, file)
    width = str(round(Image.open(file).width / 1.3))
    return tag("img", src=_address(file, "png"), alt=description, class_="chart", width=width)


def picture(pixels: np.ndarray, description: str) -> Html:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=92)
    return tag("img", src=_address(file, "jpeg"), alt=description, title=description)


def tiles(
    images: ImageSet,
    rows: Sequence[int] | np.ndarray,
    captions: Sequence[str],
    beside: Sequence[Image.Image] = (),
) -> list[Html]:
    """Each image, with any picture `beside` it, above its caption and its file's name."""
    chosen, figures = np.asarray(rows, np.int64), []
    pixels = thumbnails(images, chosen, _TILE).permute(0, 2, 3, 1).numpy()
    for at, name in enumerate(images.names(chosen)):
        shown = [picture(pixels[at], name)]
        if beside:
            small = ImageOps.pad(beside[at], (_TILE, _TILE), color="white", centering=(0, 0))
            shown.append(picture(np.asarray(small), f"Where the answer for {name} comes from"))
        caption = tag("figcaption", captions[at], tag("span", _shortened(name), class_="file"))
        figures.append(tag("figure", *shown, caption, class_="double" * bool(beside)))
    return figures


def _shortened(name: str) -> str:
    """A full path by its last folder and its file. The picture's title has all of it."""
    return "/".join(Path(name).parts[-2:]) if Path(name).is_absolute() else name


def page(title: str, *body: str) -> str:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        Html('<link rel="icon" href="data:,">'),
        tag("style", Html(Path(__file__).with_name("style.css").read_text())),
    )
    return "<!doctype html>\n" + tag("html", head, tag("body", tag("main", *body)), lang="en")


def _address(file: io.BytesIO, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
