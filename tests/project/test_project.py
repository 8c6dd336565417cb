import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
import rasterio
from PIL import Image
from slides.originals import bands, rows_of, stained, write_scene, write_slide
from support import ROOT, call, finish, patterns, save_image, start, write_classes

from scripts.write_reference import contents

WITHOUT_TORCH = "import sys; sys.modules.update(torch=None, simclr=None, feature_eval=None)\n"
COMMANDS = ["simclr", "simclr.export", "simclr.tile"]
COMMANDS += [f"feature_eval.{path.stem}" for path in sorted(ROOT.glob("feature_eval/[a-z]*.py"))]


def test_the_settings_reference_is_in_step_with_the_schemas():
    for path, text in contents().items():
        assert path.read_text(encoding="utf-8") == text, "run `make docs`"
        assert "| None |" not in text


@pytest.mark.parametrize("name", COMMANDS)
def test_help_comes_before_torch(name):
    output = finish(start("-X", "importtime", "-m", name, "--help"))
    assert "key=value" in output and not re.search(r"\| +(torch|numpy)$", output, re.MULTILINE)


def test_a_mistake_gets_status_2_and_no_traceback():
    output = finish(start(ROOT / "run.py", "epoch=3"), status=2)
    assert output == "error: the command line: unknown setting epoch. Did you mean epochs?\n"


def test_links_in_the_docs_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
        for name, anchor in links:
            assert (target := page.parent / (name or page.name)).exists(), f"{page.name}: {name}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in titles]
                assert anchor in slugs, f"{page.name}: {name}#{anchor}"


def test_the_pages_that_the_source_names_exist():
    for path in [*ROOT.glob("[bfs]*/**/*.py"), *ROOT.glob("simclr/recipes/*")]:
        for name in re.findall(r"docs/[\w-]+\.md", path.read_text(encoding="utf-8")):
            assert (ROOT / name).exists(), f"{path}: {name}"


def write_the_guides_folders():
    for number, image in enumerate(patterns(range(40))):
        save_image(f"my_images/{number}.png", image)
    for name, image in zip("abc", patterns(range(3), seed=1), strict=True):
        size = {"a": (16, 16), "b": (31, 20), "c": (24, 45)}[name]
        save_image(f"new_images/{name}.jpg", Image.fromarray(image).resize(size))
    for number, image in enumerate(patterns(range(3))):
        save_image(f"annotated/images/{number}.jpg", image)
        save_image(f"annotated/masks/{number}.png", image[..., 0] // 100)
    write_classes("labelled", 10, seed=2)
    shutil.copytree("my_images", "cells"), shutil.copytree("new_images", "new_cells")
    write_classes("other_labelled", 3, seed=3)
    for seed in range(6):
        name, colour = [("normal", (230, 150, 190)), ("tumour", (110, 60, 160))][seed % 2]
        write_slide(f"slides/{name}/{seed}.svs", stained(32, 96, colour, seed=seed))
    for seed in range(12):
        chip = bands(13, 16, 16, seed=seed) << 4 * (seed % 2)
        write_scene(f"labelled_chips/{seed % 2}/{seed}.tif", chip)
    scene = bands(13, 64, 96, seed=99)
    scene[:, :, 48:] <<= 4
    write_scene("scenes/coast.tif", scene)


def fill_in_labels(path):
    rows = rows_of(path)
    labels = ("good" if int(Path(row["path"]).stem) % 3 else "defect" for row in rows)
    lines = (f"{x['path']},{label},{x['split']}\n" for x, label in zip(rows, labels, strict=True))
    path.write_text("path,label,split\n" + "".join(lines))


def commands_in(block):
    """Each of our commands as (module, arguments), without any launcher in front of it."""
    lines = re.findall(r"^(?:\$ )?((?:python|torchrun|srun) .*)", block.replace("\\\n", ""), re.M)
    for line in lines:
        name, *arguments = shlex.split(line.replace("run.py", "-m simclr").partition(" -m ")[2])
        yield name, arguments


def cut_down(name, arguments, public):
    """The arguments for a moment's work in one process, with `public` for the hub's model."""
    short = ["max_steps=2", "precision=fp32"]
    small = ["model.width=8", "model.head_width=16"]
    if "classic" in arguments:
        small = ["dataset.input_shape=16,16,3"]
    if "adapt" in arguments:
        small = [f"fine_tune_from={public}"]
    if "backbone" in arguments:
        small = ["fine_tune_from=null", "batch_size=4"]
    if "teacher" in arguments:
        small += [f"teacher={public}"]
    if "--data" not in arguments:
        small += ["--data", "labelled"]  # the wheel's test runs on the bundled images
    extra = {
        "simclr": [*short, *small, "monitor.enabled=false"],
        "simclr.tile": ["tile_size=16"],
        "feature_eval.linear": ["weight_decays=0.1", "baselines=false"],
        "feature_eval.finetune": short,
        "feature_eval.fit": ["max_minutes=0.01", f"public={public}"],
        "feature_eval.pick": ["count=16"],
        "feature_eval.distill": ["max_steps=40", "precision=fp32", f"student={public}"],
        "feature_eval.report": ["public=none"],
    }
    kept = [word for word in arguments if not re.match("max_minutes=|epochs=|n_gpu=|count=", word)]
    return [public if word.startswith("hf:") else word for word in kept] + extra.get(name, [])


@pytest.mark.slow
def test_the_commands_and_snippets_of_the_guides_run(run, monkeypatch):
    # A moment's training leaves a student near ties, which any rounding tips.
    monkeypatch.setattr("feature_eval.prediction.int8._MOST_CHANGED", 20)
    write_the_guides_folders()
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    guides = re.findall(r"\]\((docs/.*?)\)", readme.split("| guide |")[1].split("\n\n")[0])
    used, names = set(), {}
    for page in ["README.md", *guides]:
        text = (ROOT / page).read_text(encoding="utf-8")
        for language, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.M):
            if "onnxruntime" in block:
                printed = finish(start("-c", WITHOUT_TORCH + block)).splitlines()
            elif language == "python":
                code = re.sub(r"max_minutes=\d+", "max_steps=2", block)
                code = code.replace("192, 100", "64, 1")
                exec(re.sub(r"(linear_probe\([^)]*)", r"\1, weight_decays=[0.1]", code), names)
            for name, arguments in commands_in(block):
                assert call(name, *cut_down(name, arguments, run)) == 0, f"{page}: {arguments}"
                used.add(name)
                if name == "feature_eval.pick":
                    fill_in_labels(Path(arguments[arguments.index("--out") + 1]))
        if page == "README.md":  # the guides use these names again
            shutil.rmtree("runs")
            Path("predictions.csv").unlink(), Path("student.onnx").unlink()

    assert used == set(COMMANDS) and Image.open("segmented.png").size == (64, 64)
    answers = rows_of("answers.csv")
    assert len(answers) == len(list(Path("why").glob("*.png"))) == 3
    for line, row, chances in zip(printed, answers, names["probabilities"], strict=True):
        path, label, confidence, status = line.split()
        assert (path, label, status) == (row["path"], row["class"], row["status"])
        assert float(confidence) == pytest.approx(float(row["confidence"]), abs=0.03)
        assert float(chances.max()) == pytest.approx(float(row["confidence"]), abs=1e-4)
    assert len(rows_of("tiles.csv")) == 72 and len(rows_of("slides.csv")) == 6
    assert len(list(Path("maps").glob("*.png"))) == 7
    with rasterio.open("maps/coast.tif") as raster:
        assert raster.read(1).tolist() == [[0, 0, 0, 1, 1, 1]] * 4


@pytest.mark.slow
def test_the_wheel_runs_in_an_empty_folder():
    for name in ("simclr", "feature_eval"):
        shutil.copytree(ROOT / name, f"source/{name}")
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "source")
    finish(start("-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", "source"))
    with zipfile.ZipFile(next(Path("dist").glob("*.whl"))) as wheel:
        wheel.extractall("site")
        shipped = {
            "simclr/py.typed",
            "feature_eval/py.typed",
            "feature_eval/reporting/templates/style.css",
        }
        assert shipped | {"simclr/ingest/bundled/LICENSE"} <= set(wheel.namelist())
    Path("empty").mkdir()
    # Without the site module, an editable install of the checkout cannot stand in for the wheel.
    paths = f"{Path('site').resolve()}:{sysconfig.get_path('purelib')}"
    environment = {"PYTHONPATH": paths, "XDG_CACHE_HOME": str(Path("cache").resolve())}
    for line in (
        "simclr --config fast --out run max_steps=2 model.width=8 monitor.enabled=false",
        "feature_eval.linear --ckpt run baselines=false weight_decays=0.1",
    ):
        subprocess.run(
            [sys.executable, "-S", "-m", *line.split()], cwd="empty", env=environment, check=True
        )
    assert Path("empty/run/eval/linear/results.json").exists()
