import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from support import ROOT, call, finish, patterns, save_image, start, write_classes

from scripts.write_reference import contents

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
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
        for name, anchor in links:
            assert (target := page.parent / (name or page.name)).exists(), f"{page.name}: {name}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in titles]
                assert anchor in slugs, f"{page.name}: {name}#{anchor}"


@pytest.mark.slow
def test_the_walk_through():
    for number, image in enumerate(patterns(range(60))):
        save_image(f"my_images/{number}.png", image)
        save_image(f"new_images/{number % 7}.png", image)
    write_classes("labelled", 10)
    text = (ROOT / "docs/walkthrough.md").read_text(encoding="utf-8")
    lines = re.findall(r"^python (.*)$", text, re.MULTILINE)
    assert len(lines) >= 6
    for line in lines:
        length = "max_minutes=0.01" if "feature_eval.fit" in line else "max_steps=3"
        line = re.sub(r"max_minutes=\S+", length, line)
        line += " public=none" * bool(re.search("feature_eval.(report|fit)", line))
        words = shlex.split(line.replace("run.py", "-m simclr"))
        assert call(*words[1:]) == 0, line
    assert len(Path("predictions.csv").read_text().splitlines()) == 8
    (snippet,) = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    exec(snippet)


@pytest.mark.slow
def test_the_wheel_runs_in_an_empty_folder():
    for name in ("simclr", "feature_eval"):
        shutil.copytree(ROOT / name, f"source/{name}")
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "source")
    finish(start("-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", "source"))
    with zipfile.ZipFile(next(Path("dist").glob("*.whl"))) as wheel:
        wheel.extractall("site")
        shipped = {"simclr/py.typed", "feature_eval/py.typed", "feature_eval/_report/style.css"}
        assert shipped | {"simclr/_data/bundled/LICENSE"} <= set(wheel.namelist())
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
