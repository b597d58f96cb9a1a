import sys

import pytest

import fastbin
from fastbin import FastbinError
from fastbin.plugins import load_plugins
from fastbin.schemes.names import SCHEMES

SOURCE = "import fastbin\nfastbin.register_scheme('plugged', fastbin.get_scheme('bnn'))\n"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    yield
    sys.modules.pop("my_method", None)
    SCHEMES.pop("plugged", None)


@pytest.mark.parametrize(("file", "name"), [("my_method.py", "my_method"), ("a b/my_method.py", "a b/my_method.py")])
def test_a_plugin_is_found_by_its_name_or_path(file, name, tmp_path):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text(SOURCE)
    load_plugins([name, name])
    assert fastbin.get_scheme("Plugged").name == "plugged"


def test_an_installed_plugin_needs_no_name(tmp_path, monkeypatch):
    (info := tmp_path / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[fastbin.plugins]\nmine = my_method\n")
    (tmp_path / "my_method.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    load_plugins()
    assert fastbin.get_scheme("plugged").name == "plugged"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent", "no plugin 'absent'"),
        ("absent.py", "no plugin at"),
        ("", "a module's name"),
        ("json.py", "name of another module"),
        ("my_method", "No module named 'not_installed'"),
    ],
)
def test_a_plugin_that_cannot_be_imported_is_named(name, message, tmp_path):
    (tmp_path / "json.py").write_text(SOURCE)
    (tmp_path / "my_method.py").write_text("import not_installed")
    with pytest.raises(FastbinError, match=message):
        load_plugins([name])
