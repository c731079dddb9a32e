"""Prints as JSON the scalars that TensorBoard's own reader finds in a folder: {tag: [[step, value], ...]}."""

import json
import sys

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def main() -> None:
    events = EventAccumulator(sys.argv[1]).Reload()
    tags = events.Tags()["scalars"]
    print(json.dumps({tag: [[event.step, event.value] for event in events.Scalars(tag)] for tag in tags}))


if __name__ == "__main__":
    main()
