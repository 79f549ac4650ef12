"""Builds the wheel, and `aenv` and `aenv-server` as one file each. Usage: python deploy/bundle.py DIRECTORY

A file is `launcher.sh` followed by an archive. That holds a movable copy of the Python that runs this, and whatever pip
installs of the wheel. So the server finds a real interpreter and real sources there, and nothing is listed by hand.
"""

import compileall
import gzip
import hashlib
import os
import platform
import py_compile
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROGRAMS = {"aenv": "", "aenv-server": "[server]"}  # With their extras.

_STANDARD_LIBRARY = f"lib/python{sysconfig.get_python_version()}"
_UNUSED = shutil.ignore_patterns(
    "__pycache__", "site-packages", "dist-packages", "sitecustomize.py", "config-*", "test", "_test*", "idlelib",
    "lib2to3", "ensurepip", "turtle*", "tkinter", "_tkinter*", "nis.*", "readline.*", "_dbm.*", "_gdbm.*",
)  # fmt: skip
# These stay the host's, since the server also loads the host's libnftables and libext2fs.
_GLIBC = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|util|pthread|resolv))\.so\.")


def main() -> None:
    (output,) = map(Path, sys.argv[1:])
    output.mkdir(parents=True, exist_ok=True)
    os.umask(0o022)
    with tempfile.TemporaryDirectory() as directory:
        scratch = Path(directory)
        _pip("wheel", "--no-deps", "--wheel-dir", scratch, ROOT)
        (wheel,) = scratch.glob("*.whl")
        print(shutil.copy(wheel, output))
        _copy_python(scratch / "python")
        for name, extra in PROGRAMS.items():
            tree = shutil.copytree(scratch / "python", scratch / name, copy_function=os.link)
            _install(f"{wheel}{extra}", name, tree)
            _write(name, tree, output / name)
            print(output / name)


def _pip(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments], check=True)


def _copy_python(tree: Path) -> None:
    shutil.copytree(sysconfig.get_path("stdlib"), tree / _STANDARD_LIBRARY, ignore=_UNUSED)
    (tree / "bin").mkdir()
    binaries = [shutil.copy(Path(sys.executable).resolve(), tree / "bin/python3"), *tree.rglob("*.so")]
    listing = subprocess.check_output(["ldd", Path(sys.executable).resolve(), *binaries[1:]], text=True)
    for name, path in dict(re.findall(r"(\S+) => (/\S+)", listing)).items():
        if not _GLIBC.match(name := Path(name).name):
            binaries.append(shutil.copy(path, tree / "lib" / name))
    for binary in map(Path, binaries):  # Helpers start with an empty environment, so LD_LIBRARY_PATH would not do.
        search_path = f"$ORIGIN/{os.path.relpath(tree / 'lib', binary.parent)}"
        subprocess.run(["patchelf", "--force-rpath", "--set-rpath", search_path, binary], check=True)
    # This file is the whole of sys.path, and makes Python ignore its variables and the working directory.
    paths = (_STANDARD_LIBRARY, f"{_STANDARD_LIBRARY}/lib-dynload", "packages")
    (tree / "bin/python3._pth").write_text("".join(f"../{path}\n" for path in paths))
    _compile(tree / _STANDARD_LIBRARY)


def _install(requirement: str, name: str, tree: Path) -> None:
    packages = tree / "packages"
    _pip("install", "--no-compile", "--constraint", ROOT / "constraints.txt", "--target", packages, requirement)
    _, script = (packages / "bin" / name).read_text().split("\n", 1)  # Its first line names the builder's Python.
    (tree / "bin" / name).write_text(script)
    shutil.rmtree(packages / "bin")
    for tests in list(packages.glob("numpy/**/tests")):  # A third of what there is to compile.
        shutil.rmtree(tests, ignore_errors=True)
    _compile(packages)


def _compile(directory: Path) -> None:
    """Ahead of time, for a quick start. Unchecked, since the sources never change."""
    mode = py_compile.PycInvalidationMode.UNCHECKED_HASH
    compileall.compile_dir(directory, quiet=1, workers=0, invalidation_mode=mode, stripdir=str(directory))


def _write(name: str, tree: Path, target: Path) -> None:
    archive = tree.with_suffix(".tar.gz")
    with gzip.open(archive, "wb", compresslevel=4) as packed, tarfile.open(fileobj=packed, mode="w|") as tar:
        tar.add(tree, ".")
    content, launcher = archive.read_bytes(), (ROOT / "deploy/launcher.sh").read_text()
    for key, value in {
        "NAME": name,
        "DIGEST": hashlib.sha256(content).hexdigest()[:16],
        "SYSTEM": f"{platform.system()} {platform.machine()}",
        "LIBC": " ".join(platform.libc_ver()),
        "ARCHIVE_LINE": str(launcher.count("\n") + 1),
    }.items():
        launcher = launcher.replace(f"@{key}@", value)
    target.write_bytes(launcher.encode() + content)
    target.chmod(0o755)


if __name__ == "__main__":
    main()
