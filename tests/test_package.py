import ast
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = [ROOT / "mtdetr", ROOT / "export" / "mtdetr_export", ROOT / "cli" / "mtdetr_cli"]
LAYERS = [f"mtdetr.{name}" for name in ("ops", "model", "data", "runtimes", "training", "pool", "review")]
LAYERS += ["mtdetr.serving", "mtdetr.doctor", "mtdetr_export", "mtdetr_cli"]


def sources():
    for package in PACKAGES:
        for path in package.rglob("*"):
            if path.is_file() and "__pycache__" not in path.parts:
                yield path, path.relative_to(package.parent)


def layer(module):
    return next((rank for rank, name in enumerate(LAYERS) if f"{module}.".startswith(f"{name}.")), -1)


def test_imports_point_one_way():
    backwards = []
    for path, name in sources():
        for node in ast.walk(ast.parse(path.read_bytes())) if path.suffix == ".py" else []:
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported = [f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names]
                backwards += [(name, module) for module in imported if layer(module) > layer(".".join(name.parts))]
    assert backwards == []


def test_the_wheel_holds_every_source_file_and_no_other(tmp_path):
    for name in ("pyproject.toml", "README.md", "LICENSE", "mtdetr", "export", "cli"):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, tmp_path / name)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=tmp_path, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert packed == {name.as_posix() for _, name in sources()}
