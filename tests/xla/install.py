"""Installs the gate's jaxlib and worker into a folder: `python tests/xla/install.py FOLDER`.

That jaxlib needs a later Python than the project does. XLA_PYTHON names one. Otherwise this looks for one.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
OLDEST = (3, 12)


def candidates():
    """A version manager's shim on PATH may refuse to run a version that is not selected, so its folders follow."""
    if chosen := os.environ.get("XLA_PYTHON"):
        return [chosen]
    home = Path(os.path.expanduser("~"))
    on_path = [path for folder in os.get_exec_path() for path in Path(folder).glob("python3*")]
    pyenv = Path(os.environ.get("PYENV_ROOT") or home / ".pyenv") / "versions"
    uv = Path(os.environ.get("UV_PYTHON_INSTALL_DIR") or home / ".local/share/uv/python")
    managed = [path for folder in (pyenv, uv) for path in sorted(folder.glob("*/bin/python3"))]
    later = [
        path for path in on_path if (name := re.fullmatch(r"python3\.(\d+)", path.name)) and int(name[1]) >= OLDEST[1]
    ]
    return [
        sys.executable,
        *sorted(later, key=lambda path: path.name),
        *filter(None, [shutil.which("python3")]),
        *managed,
    ]


def works(python):
    """Debian's Python lacks ensurepip until python3-venv is installed."""
    code = f"import ensurepip, sys; assert sys.implementation.name == 'cpython' and sys.version_info >= {OLDEST}"
    try:
        return subprocess.run([python, "-I", "-c", code], capture_output=True, check=False).returncode == 0
    except OSError:
        return False


def find_python():
    if python := next(filter(works, candidates()), None):
        return python
    chosen = os.environ.get("XLA_PYTHON")
    found = f"XLA_PYTHON is {chosen!r}, which is none" if chosen else "there is none on PATH or under pyenv or uv"
    sys.exit(
        f"The gate's jaxlib needs a Python {OLDEST[0]}.{OLDEST[1]} or later that has venv, and {found}. "
        "Nothing was checked. Install one, or name it in XLA_PYTHON."
    )


def install(folder):
    subprocess.run([find_python(), "-m", "venv", "--clear", "--without-pip", folder / "venv"], check=True)
    # Nothing is compiled ahead, since the worker imports a small part of what is installed.
    pip = [
        sys.executable,
        "-m",
        "pip",
        "--python",
        folder / "venv/bin/python",
        "--quiet",
        "--disable-pip-version-check",
    ]
    if subprocess.run([*pip, "install", "--no-compile", "-r", HERE / "requirements.txt"], check=False).returncode != 0:
        sys.exit(f"pip could not install {HERE / 'requirements.txt'}. Nothing was checked.")
    (folder / "worker.py").unlink(missing_ok=True)
    (folder / "worker.py").symlink_to(os.path.relpath(HERE / "worker.py", folder.resolve()))


if __name__ == "__main__":
    install(Path(sys.argv[1]))
