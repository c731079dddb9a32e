"""Writes the sources of this Python's installed packages as JSON Lines, one document each, in a seeded order.

python bench/python_corpus.py python.jsonl
"""

import argparse
import json
import random
import site
import sys
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--megabytes", type=int, default=90)
    args = parser.parse_args()

    # The smallest files are mostly stubs, and the largest tables.
    files = [path for folder in site.getsitepackages() for path in Path(folder).rglob("*.py")]
    files = sorted(path for path in files if path.is_file() and 200 < path.stat().st_size < 200_000)
    random.Random(0).shuffle(files)
    left = args.megabytes * 10**6
    with args.out.open("x", encoding="utf-8") as out:
        for path in files:
            text = path.read_text(encoding="utf-8", errors="replace")
            print(json.dumps({"text": text}), file=out)
            if (left := left - len(text)) <= 0:
                return
    sys.exit(f"error: the installed packages are {left / 1e6:.0f} MB short; install more, or ask for less")


if __name__ == "__main__":
    main()
