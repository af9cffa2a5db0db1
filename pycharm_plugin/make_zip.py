"""Builds dist/saferepr-VERSION.zip with a JDK, 17 or later, pip and Gson. Needs no IDE."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from make_bundle import HERE, make_bundle, version

WORK = HERE / "build" / "javac"
STUBS = WORK / "stubs"
DIST = HERE / "dist"
GSON = Path(os.environ.get("GSON_JAR", "/usr/share/java/gson.jar")).absolute()


def compile_java(sources, into, *class_path):
    options = ["--release", "17", "-encoding", "UTF-8", "-Xlint:all", "-Werror", "-d", into]
    options += ["--class-path", os.pathsep.join(map(str, class_path))] if class_path else []
    # Relative, since Windows limits the length of a command.
    files = sorted(file.relative_to(sources) for file in sources.rglob("*.java"))
    subprocess.run(["javac", *options, *files], cwd=sources, check=True)


def make_jar(jar):
    classes = WORK / "classes"
    compile_java(HERE / "platform" / "stubs", STUBS)
    compile_java(HERE / "src" / "main" / "java", classes, STUBS, GSON)
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(
        HERE / "src" / "main" / "resources", classes, ignore=ignored, dirs_exist_ok=True
    )
    descriptor = classes / "META-INF" / "plugin.xml"
    text = descriptor.read_text(encoding="utf-8")
    text = text.replace("<vendor>", f"<version>{version()}</version>\n  <vendor>")
    descriptor.write_text(text, encoding="utf-8")
    jar.parent.mkdir(parents=True)
    # The IDE has a Gson too, but its libraries are not part of its API.
    shutil.copy(GSON, jar.with_name("gson.jar"))
    subprocess.run(["jar", "--create", "--file", jar, "-C", classes, "."], check=True)


def main():
    if not (shutil.which("javac") and shutil.which("jar")):
        sys.exit("javac and jar are not on PATH. Install a JDK, 17 or later.")
    if not GSON.is_file():
        sys.exit(f"{GSON} does not exist. Download Gson's jar, and set GSON_JAR to its path.")
    shutil.rmtree(WORK, ignore_errors=True)
    shutil.rmtree(DIST, ignore_errors=True)
    plugin = WORK / "zip" / "saferepr"
    try:
        make_jar(plugin / "lib" / "saferepr.jar")
        make_bundle(plugin / "python")
    except subprocess.CalledProcessError:
        sys.exit("The plugin was not built: see the error above.")
    print(shutil.make_archive(DIST / f"saferepr-{version()}", "zip", plugin.parent, plugin.name))


if __name__ == "__main__":
    main()
