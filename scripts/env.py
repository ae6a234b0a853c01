"""Run a script or a module in the project's own environment, which is made on first use.

python3 scripts/env.py scripts/train.py configs/breast_cancer.toml
python3 scripts/env.py pytest
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
TORCH = "torch==2.13.0"


def main(arguments: list[str]) -> int:
    if not arguments:
        sys.exit(__doc__)
    stamp, wanted = ENVIRONMENT / "installed.txt", TORCH + (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    if not stamp.exists() or stamp.read_text(encoding="utf-8") != wanted:
        print(f"Setting up {ENVIRONMENT}. This takes a few minutes, once.", file=sys.stderr)
        if not any(PYTHON.parent.glob("pip*")):  # making it again fails if it links to the running interpreter
            venv.create(ENVIRONMENT, with_pip=True)
        subprocess.run([PYTHON, "-m", "pip", "install", "--quiet", TORCH, "--editable", f"{ROOT}[dev]"], check=True)
        stamp.write_text(wanted, encoding="utf-8")
    return subprocess.call([PYTHON, *([] if arguments[0].endswith(".py") else ["-m"]), *arguments])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
