"""The code has the structure that docs/architecture.md describes."""

import ast
import graphlib
import importlib
import py_compile
import re
import shutil
import subprocess
import sys
import tomllib
from collections import defaultdict
from pathlib import Path

import pytest

PROJECT = Path(__file__).parent.parent
PACKAGES = [
    ".".join(path.parent.relative_to(root.parent).parts)
    for root in (PROJECT / "hexsym", PROJECT / "index/hexsym_index")
    for path in root.rglob("__init__.py")
]


def iterate_imports(directory):
    """Yield (file, imported module) for every import statement below ``directory``."""
    for path in directory.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield path, node.module
            elif isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)


def test_layers_import_only_from_earlier_layers():
    architecture = (PROJECT / "docs/architecture.md").read_text()
    layers = re.findall(r"^  (\w+)(?:/|\.py) ", architecture, re.M)
    assert set(layers) == {
        path.stem for path in (PROJECT / "hexsym").glob("[!_]*") if path.suffix in ("", ".py")
    }
    upward_imports = [
        (path, module)
        for path, module in iterate_imports(PROJECT / "hexsym")
        if (layer := path.relative_to(PROJECT).with_suffix("").parts[1]) in layers
        and module.startswith("hexsym.")
        and layers.index(module.split(".")[1]) > layers.index(layer)
    ]
    assert upward_imports == []


def test_import_graph_is_acyclic():
    graph = defaultdict(set)
    for path, module in iterate_imports(PROJECT / "hexsym"):
        graph[".".join(path.relative_to(PROJECT).with_suffix("").parts)].add(module)
    assert list(graphlib.TopologicalSorter(graph).static_order())


def test_store_does_not_import_hexsym():
    imported = {module.split(".")[0] for _, module in iterate_imports(PROJECT / "index")}
    assert "hexsym" not in imported


def test_every_package_is_installed():
    config = tomllib.loads((PROJECT / "pyproject.toml").read_text())["tool"]["setuptools"]
    assert "packages" not in config  # setuptools then discovers all packages under package-dir.
    assert set(config["package-dir"]) == {name.split(".")[0] for name in PACKAGES}


@pytest.mark.parametrize("name", PACKAGES)
def test_every_export_exists_and_has_a_docstring(name):
    package = importlib.import_module(name)
    for export in getattr(package, "__all__", ()):
        value = getattr(package, export)
        assert not isinstance(value, type(package)), f"a module shadows {export}"
        assert value.__doc__, export


def test_importing_a_command_imports_no_large_library():
    program = "import sys, hexsym.cli.index; print({'numpy', 'h5py', 'PIL'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_exports_work_in_a_bytecode_only_install(tmp_path):
    for name in "__init__", "runtime/__init__", "runtime/errors":
        py_compile.compile(PROJECT / f"hexsym/{name}.py", tmp_path / f"hexsym/{name}.pyc")
    for name in "__init__", "runtime/__init__":
        shutil.copy(PROJECT / f"hexsym/{name}.pyi", tmp_path / f"hexsym/{name}.pyi")
    program = "import hexsym; print(hexsym.__file__[-3:], hexsym.HexsymError.__name__)"
    output = subprocess.check_output([sys.executable, "-c", program], text=True, cwd=tmp_path)
    assert output == "pyc HexsymError\n"
