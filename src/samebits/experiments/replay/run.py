"""A whole replay."""

import contextlib
import time

from samebits.errors import SamebitsError, say
from samebits.experiments.replay.outcome import Replay
from samebits.experiments.replay.supervisor import Supervisor
from samebits.experiments.replay.tally import Tally
from samebits.recording.reader import Recording

_SECONDS_BETWEEN_NOTES = 15


def run_replay(recording: Recording, device: str, profile: str | None, seconds: float) -> Replay:
    if not recording.header.full:
        raise SamebitsError(
            f"{recording.path} holds no tensors, so it cannot be replayed. Record it with `samebits record --full`, "
            "or compare it with another recording using `samebits diff`."
        )
    tally = Tally(recording, Replay(recording.path, device, profile))
    indices = [index for index in range(len(recording)) if not recording.name_at(index).startswith("samebits.")]
    noted_at = time.monotonic()
    with contextlib.closing(Supervisor(recording, device, profile, seconds)) as supervisor:
        for done, index in enumerate(indices):
            tally.add(index, supervisor.replay(index))
            if time.monotonic() - noted_at > _SECONDS_BETWEEN_NOTES:
                say(f"replayed {done + 1:,} of {len(indices):,} operations")
                noted_at = time.monotonic()
    return tally.finish(supervisor.facts)
