"""The promises that the docs make."""

import ast
import re
from functools import partial
from pathlib import Path

import pytest
from tiny import photo, shapes_dataset, write

import roicli

ROOT = Path(__file__).parents[1]


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("page", ["pooling.md", "python.md"])
def test_the_manuals_python_runs(page, tiny, monkeypatch):
    shapes_dataset("data", train=2, val=1)
    monkeypatch.setattr(roicli, "train", partial(roicli.train, weights=tiny, epochs=1))
    assert python_blocks(page)
    exec("\n".join(python_blocks(page)), {})


def test_how_it_works_quotes_the_model_as_it_is_and_every_line_of_it():
    def lines(code):
        return [line.strip() for line in code.splitlines()]

    source = (ROOT / "roicli/model/faster_rcnn.py").read_text()
    quoted = [lines(block) for block in python_blocks("how-it-works.md") if "import" not in block]
    for block in quoted:
        assert "\n".join(["", *block, ""]) in "\n".join([*lines(source), ""])
    for method in ast.walk(ast.parse(source)):
        if isinstance(method, ast.FunctionDef) and method.name != "__init__":
            for step in (s for s in method.body if not isinstance(s, ast.Expr | ast.Assert)):
                assert any(lines(source)[step.lineno - 1] in block for block in quoted)


@pytest.mark.slow
def test_how_it_works_example_runs():
    (example,) = (block for block in python_blocks("how-it-works.md") if "import" in block)
    exec(example, {})


def test_imports_point_the_way_that_the_layout_page_says():
    rows = re.findall(
        r"^\| (`.*?) \|", (ROOT / "docs/layout.md").read_text().split("Beside it")[0], re.MULTILINE
    )
    level = {name: index for index, row in enumerate(rows) for name in re.findall(r"\w+", row)}
    for path in (ROOT / "roicli").rglob("[!_]*.py"):
        own = level[path.relative_to(ROOT / "roicli").parts[0].removesuffix(".py")]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("roicli."):
                assert level[node.module.split(".")[1]] <= own, f"{path} imports {node.module}"


def test_the_shipped_weights_stay_small():
    assert sum(path.stat().st_size for path in (ROOT / "weights").iterdir()) < 45_000_000


def test_the_manuals_search_finds_the_same_region_first(cli, tiny, capfd):
    for name, seed in (("a", 0), ("b", 1), ("c", 0)):
        photo(f"photos/{name}.png", seed=seed)
    boxes = write(
        "boxes.csv", "image,x1,y1,x2,y2\n" + "\n".join(f"{x}.png,5,5,60,70" for x in "abc")
    )
    assert cli("features", "photos", "-p", boxes, "--weights", tiny, "-o", "features").code == 0
    page = (ROOT / "docs/features.md").read_text()
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], {})
    same, other = capfd.readouterr().out.splitlines()
    assert same.startswith("1.00") and other.split()[1] == "b"
