import ast
import graphlib
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.util import resolve_name
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PACKAGES = [ROOT / "mtdetr", ROOT / "export" / "mtdetr_export", ROOT / "cli" / "mtdetr_cli"]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]

INSIDE = ["ops", "model", "data", "runtimes", "training", "pool", "review", "serving", "doctor"]
# First the other modules directly in `mtdetr`. `mtdetr` itself is the public API, which passes on names from them all.
LAYERS = [r"mtdetr\.\w+", *(rf"mtdetr\.{name}\b.*" for name in INSIDE), "mtdetr", "mtdetr_export.*", "mtdetr_cli.*"]

DISTRIBUTIONS = {"PIL": "pillow", "bson": "pymongo", "sklearn": "scikit-learn", "yaml": "pyyaml"}
NOT_IMPORTED_BY_NAME = {"onnxruntime-gpu", "tensorrt"}


def sources():
    for package in PACKAGES:
        for path in package.rglob("*"):
            if path.is_file() and "__pycache__" not in path.parts:
                yield path, path.relative_to(package.parent)


FILES = {
    ".".join(name.with_suffix("").parts).removesuffix(".__init__"): (path, ".".join(name.parent.parts))
    for path, name in sources()
    if path.suffix == ".py"
}


def imported_by(source, package):
    """Modules, whether they are imported at the top, in a function or for type checking."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (name if (name := f"{base}.{alias.name}") in FILES else base for alias in node.names)


@pytest.fixture(scope="module")
def imports():
    return {module: set(imported_by(path.read_bytes(), package)) for module, (path, package) in FILES.items()}


def layer(module):
    """A subpackage that LAYERS lacks is an error."""
    return max(rank for rank, pattern in enumerate(LAYERS) if re.fullmatch(pattern, module))


def backwards(module, imported):
    return {other for other in imported if other in FILES and layer(other) > layer(module)}


def test_imports_point_one_way(imports):
    assert {module: found for module in imports if (found := backwards(module, imports[module]))} == {}


def test_no_modules_import_each_other(imports):
    graphlib.TopologicalSorter({module: found - {module} for module, found in imports.items()}).prepare()


@pytest.mark.parametrize(
    ("module", "source"),
    [
        ("mtdetr.config", "import mtdetr.ops"),
        ("mtdetr.model.card", "def late():\n    from mtdetr.data.images import read_image"),
        ("mtdetr.pool.store", "from ..review import app"),
        ("mtdetr.data.images", "from mtdetr import load"),
        ("mtdetr.serving.app", "from mtdetr_export import export"),
        ("mtdetr_export.graph", "import mtdetr_cli.main"),
    ],
)
def test_an_import_the_wrong_way_is_noticed(module, source):
    assert backwards(module, imported_by(source, FILES[module][1]))


def distribution(module):
    first, *rest = module.split(".")
    return f"cuda-{rest[0]}" if first == "cuda" else DISTRIBUTIONS.get(first, first.replace("_", "-"))


def test_what_is_imported_is_what_is_declared(imports):
    modules = {module for found in imports.values() for module in found} - FILES.keys()
    used = {distribution(module) for module in modules if module.partition(".")[0] not in sys.stdlib_module_names}
    groups = [PROJECT["dependencies"], *(group for name, group in EXTRAS.items() if name != "dev")]
    assert used | NOT_IMPORTED_BY_NAME == {Requirement(line).name for group in groups for line in group}


def test_every_dependency_has_a_lower_bound():
    requirements = [Requirement(line) for group in (PROJECT["dependencies"], *EXTRAS.values()) for line in group]
    assert [each.name for each in requirements if ">=" not in str(each.specifier)] == []


def test_the_wheel_holds_every_source_file_and_no_other(tmp_path):
    for name in ("pyproject.toml", "README.md", "LICENSE", "mtdetr", "export", "cli"):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, tmp_path / name)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=tmp_path, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert packed == {name.as_posix() for _, name in sources()}
    assert packed >= {f"{package.name}/py.typed" for package in PACKAGES}
