import ast
import re

import pytest

import jaxcnn as jc
from tests.helpers import ROOT, python

#: What each part may import, besides itself.
MAY_IMPORT = {
    "extras": set(),
    "tables": set(),
    "core": {"kernels"},
    "kernels": set(),
    "data": {"extras", "core", "io"},
    "layers": {"core", "kernels"},
    "io": {"extras", "core", "kernels", "layers"},
    "training": {"tables", "core", "kernels", "layers", "io"},
    "inference": {"core", "training"},
    "sweeps": {"tables", "core", "io", "training"},
    "analysis": {"extras", "tables", "core", "kernels", "layers", "training", "sweeps"},
    "models": {"extras", "core", "layers", "io", "data"},
    "saving": {"core", "layers", "io", "data", "models"},
}


def test_imports_point_one_way():
    for path in set((ROOT / "jaxcnn").rglob("*.py")) - {ROOT / "jaxcnn/__init__.py"}:
        part = path.relative_to(ROOT).parts[1].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [
                    f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".")
                    for alias in node.names
                ]
                used = {f"{name}.".split(".")[1] for name in names if name.startswith("jaxcnn")}
                assert used <= MAY_IMPORT[part] | {part}, path


def test_importing_changes_nothing_and_needs_no_extra():
    script = """
import os, sys, jax, optax
before = dict(os.environ), dict(jax.config.values)
import jaxcnn
assert before == (dict(os.environ), dict(jax.config.values))
jax.config.update("jax_num_cpu_devices", 2)  # An error once a device has been touched.
extras = {"matplotlib", "PIL", "sklearn", "pooch", "huggingface_hub", "torch"}
print(sorted(extras & set(sys.modules)))
"""
    assert python("-c", script).strip() == "[]"


def test_every_public_name_has_a_docstring():
    for name in jc.__all__:
        # A dataclass with none is given its signature instead.
        docstring = getattr(jc, name).__doc__
        assert docstring, name
        assert not docstring.startswith(f"{name}("), name


PAGES = [
    path
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in path.read_text("utf-8")
]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(p, id=p.name, marks=[pytest.mark.download] * (p.stem == "pretrained"))
        for p in PAGES
    ],
)
def test_the_manuals_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks, names = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL), {}
    for block in blocks:
        exec(compile(block, page.name, "exec"), names)
    assert names["jc"] is jc


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_manuals_links_resolve():
    def resolves(page, link):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = [
        (page, link)
        for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
        for link in re.findall(r"\]\(([^)\s]+)\)", prose(page))
        if "://" not in link
    ]
    assert links
    assert [(page.name, link) for page, link in links if not resolves(page, link)] == []
