"""Times `fp8 tokenize` on the same documents in each container. It needs pyarrow, and seven times the size in free disk.

python bench/containers.py FP8 --megabytes 100 1000 [--chats] [FLAGS OF TOKENIZE]
"""

import argparse
import csv
import json
import os
import random
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

Rows = list[dict[str, Any]]

CONTAINERS = ("jsonl", "json", "csv", "parquet", "arrow")
# As `datasets` writes them.
BATCH_ROWS = 1000


def batches(megabytes: float, chats: bool) -> Iterator[Rows]:
    """Stretches of the manual, of 2,000 characters on average."""
    text = "".join(page.read_text() for page in sorted((Path(__file__).parent.parent / "docs").glob("*.md")))
    generator, characters = random.Random(0), 0
    while characters < megabytes * 1e6:
        starts = [generator.randrange(len(text) - 4000) for _ in range(BATCH_ROWS)]
        texts = [text[start : start + generator.randrange(100, 3900)] for start in starts]
        characters += sum(map(len, texts))
        yield [chat(piece) if chats else {"text": piece} for piece in texts]


def chat(text: str) -> dict[str, Any]:
    text = text.replace("think>", "")
    return {"messages": [{"role": "user", "content": text[:50]}, {"role": "assistant", "content": text[50:]}]}


def write(path: Path, megabytes: float, chats: bool) -> None:
    all_batches, schema = batches(megabytes, chats), pa.Table.from_pylist(next(batches(1, chats))).schema
    if path.suffix in (".parquet", ".arrow"):
        with (pq.ParquetWriter if path.suffix == ".parquet" else pa.ipc.new_stream)(str(path), schema) as writer:
            for batch in all_batches:
                writer.write_table(pa.Table.from_pylist(batch, schema))
        return
    rows = (row for batch in all_batches for row in batch)
    with path.open("w", newline="", encoding="utf-8") as file:
        if path.suffix == ".csv":
            table = csv.writer(file)
            table.writerow(schema.names)
            table.writerows([json.dumps(row["messages"]) if chats else row["text"]] for row in rows)
        elif path.suffix == ".jsonl":
            file.writelines(json.dumps(row) + "\n" for row in rows)
        else:
            file.writelines(("," if index else "[") + json.dumps(row) for index, row in enumerate(rows))
            file.write("]")


def measure(command: list[str], out: Path) -> dict[str, Any]:
    """The processor's seconds, since the clock's are the disk's and the neighbours' as much as ours."""
    process, peak = subprocess.Popen([*command, "--out", out], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL), 0
    # The peak that `wait4` reports would include this process's own.
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        status = Path(f"/proc/{process.pid}/status").read_text()
        peak = max([peak, *(int(line.split()[1]) for line in status.splitlines() if line.startswith("VmHWM"))])
        time.sleep(0.02)
    assert ended[1] == 0, f"{command} has failed"
    checksum = json.loads((out / "fp8-corpus.json").read_text())["crc32c"]
    shutil.rmtree(out)
    return {"seconds": round(ended[2].ru_utime + ended[2].ru_stime, 2), "peak_mb": peak // 1000, "crc32c": checksum}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("fp8")
    parser.add_argument("--megabytes", type=float, nargs="+", default=[100, 1000])
    parser.add_argument("--chats", action="store_true")
    parser.add_argument("--repeats", type=int, default=3)
    args, flags = parser.parse_known_args()
    for megabytes in args.megabytes:
        runs: dict[str, list[dict[str, Any]]] = {container: [] for container in CONTAINERS}
        with tempfile.TemporaryDirectory() as folder:
            for container in CONTAINERS:
                write(Path(folder) / f"data.{container}", megabytes, args.chats)
            # They take turns, so that all meet the same load on the machine.
            for container in CONTAINERS * args.repeats:
                command = [args.fp8, "tokenize", "--data", f"{folder}/data.{container}", *flags]
                runs[container].append(measure(command, Path(folder) / "corpus"))
        results = {container: min(each, key=lambda run: run["seconds"]) for container, each in runs.items()}
        for container, best in results.items():
            assert best["crc32c"] == results["jsonl"]["crc32c"], f"{container} has other tokens"
            speed = round(results["jsonl"]["seconds"] / best["seconds"], 2)
            print(json.dumps({"container": container, "megabytes": megabytes, "speed": speed, **best}), flush=True)


if __name__ == "__main__":
    main()
