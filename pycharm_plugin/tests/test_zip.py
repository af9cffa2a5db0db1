import ast
import zipfile
from email.parser import Parser
from xml.etree import ElementTree

import manifest
import pytest
from class_files import read_classes
from make_bundle import HERE, ROOT, version
from make_zip import STUBS

MANIFEST = (HERE / "platform" / "manifest.txt").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def jar(plugin, tmp_path_factory):
    folder = tmp_path_factory.mktemp("jar")
    with zipfile.ZipFile(plugin / "lib" / "saferepr.jar") as archive:
        archive.extractall(folder)
    return folder


@pytest.fixture(scope="module")
def classes(jar):
    return read_classes(jar), read_classes(STUBS)


def test_the_jar_uses_exactly_the_platform_members_in_the_manifest(classes):
    assert manifest.differences(*classes, manifest.parse(MANIFEST)) == []


@pytest.mark.parametrize(
    ("old", "new", "finding"),
    [
        ("  abstract isOpen():Z\n", "", "not listed: com.intellij.openapi.project.Project isOpen"),
        ("  queue():V\n", "", "not listed: com.intellij.openapi.progress.Task queue"),
        ("  sessionPaused():V\n", "", "not listed: com.intellij.xdebugger.XDebugSessionListener"),
        ("  navigate(Z):V", "  navigate(Z):Z", "not listed: com.intellij.openapi.fileEditor"),
        ("static DATA_KEY", "DATA_KEY", "the stub differs: com.intellij.xdebugger.XDebugSession D"),
        (
            "interface com.intellij.openapi.pro",
            "class com.intellij.openapi.pro",
            "the stub differs",
        ),
        ("mentioned com.intellij.execution.Executor\n", "", "not listed: com.intellij.execution"),
        ("  expire():V\n", "  expire():V\n  hideBalloon():V\n", "not used"),
    ],
)
def test_a_manifest_that_is_out_of_step_is_caught(classes, old, new, finding):
    found = manifest.differences(*classes, manifest.parse(MANIFEST.replace(old, new)))
    assert any(line.startswith(finding) for line in found), found


def test_no_stub_is_shipped(plugin, classes):
    assert {name.rpartition(".")[0] for name in classes[0]} == {"saferepr.pycharm"}
    java = [path for path in plugin.rglob("*") if path.suffix in (".jar", ".class", ".java")]
    assert sorted(java) == [plugin / "lib" / "gson.jar", plugin / "lib" / "saferepr.jar"]


def test_plugin_xml_names_what_exists(jar, classes):
    descriptor = ElementTree.parse(jar / "META-INF" / "plugin.xml").getroot()
    assert descriptor.findtext("version") == version()
    groups = {each.get("group-id") for each in descriptor.iter("add-to-group")}
    assert groups == manifest.parse(MANIFEST).groups
    [listener], [action] = descriptor.iter("listener"), descriptor.iter("action")
    assert listener.get("topic") in classes[0][listener.get("class")].supertypes
    assert action.get("text") == "Replay on CPU"
    assert ElementTree.parse(jar / action.get("icon").lstrip("/")).getroot().tag.endswith("svg")


def test_the_bundle_is_the_package_and_its_licensed_dependencies_for_python_3_10(plugin):
    def sources(folder):
        return {path.relative_to(folder) for path in folder.rglob("*.py")}

    bundle = plugin / "python"
    assert sources(bundle / "saferepr") == sources(ROOT / "saferepr")
    for name in ("cloudpickle", "platformdirs"):
        [info] = bundle.glob(f"{name}-*.dist-info")
        assert list(info.rglob("LICENSE*"))
        oldest = Parser().parsestr((info / "METADATA").read_text("utf-8"))["Requires-Python"]
        assert tuple(map(int, oldest.removeprefix(">=").split("."))) <= (3, 10)
    for path in bundle.rglob("*.py"):
        ast.parse(path.read_bytes(), path, feature_version=(3, 10))
