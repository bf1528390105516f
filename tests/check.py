"""Runs every check of the project: `python -m tests.check`, or one: `python -m tests.check STEP [ARGUMENT...]`."""

import argparse
import os
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = ("api", "engine", "vk", "_ext", "quant")
LINKS = ROOT / ".links_cache"
IN_TWO_PROCESSES = ("--numprocesses", "2", "--dist", "worksteal")  # each can take 4 GB


def run(tool, *arguments, **environment):
    scripts = sysconfig.get_path("scripts")
    environment["PATH"] = os.pathsep.join([scripts, *os.get_exec_path()])  # the tools call one another by name
    return subprocess.run([Path(scripts, tool), *arguments], cwd=ROOT, env=os.environ | environment).returncode == 0


def mypy(paths):
    """mypy cannot follow the renaming in setup.cfg, so it reads the source through a `pillion` folder of links."""
    (LINKS / "pillion").mkdir(parents=True, exist_ok=True)
    for package in PACKAGES:
        with suppress(FileExistsError):
            (LINKS / "pillion" / package).symlink_to(Path("..", "..", package), target_is_directory=True)
    paths = paths or [*PACKAGES, "perf"]
    linked = [LINKS / "pillion" / path if Path(path).parts[0] in PACKAGES else path for path in paths]
    return run("mypy", *linked, MYPYPATH=str(LINKS))


STEPS = {
    "ruff": lambda paths: run("ruff", "check", *paths),
    "format": lambda paths: run("ruff", "format", "--check", *paths),
    "cython": lambda paths: run("cython-lint", *(paths or sorted(ROOT.glob("_ext/*.p[xy][dx]")))),
    "imports": lambda options: run("lint-imports", "--no-logo", *options),
    "mypy": mypy,
    "pytest": lambda options: run("pytest", *(options or IN_TWO_PROCESSES)),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", nargs="?", choices=STEPS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="paths or options for that step's tool")
    chosen = parser.parse_args()
    failed = []
    for name in [chosen.step] if chosen.step else STEPS:
        print(f"== {name}", flush=True)
        if not STEPS[name](chosen.arguments):
            failed.append(name)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
