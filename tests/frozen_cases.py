"""Stored recordings of the known cases, so that the analysis is tested on fixed evidence and without PyTorch.

`python tests/frozen_cases.py CASE ...` records and adds those, if the report on them is right.
Each case's answer stays in its cases.toml. The cases of one script share an archive, as they share most of their bytes.
"""

import io
import lzma
import re
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path

import msgspec
import zstandard
from known_cases import FOLDERS, cases_in
from support import FIXTURES, ROOT

import samebits
from samebits.recording import container

FOLDER = FIXTURES / "cases"
EVERY_CASE = {case.name: case for case in cases_in(".", *FOLDERS)}
NOWHERE = "/srv"  # every path in a stored recording begins so
_UNCOMPRESSED = zstandard.ZstdCompressor(level=-(1 << 17))  # which lets the archive see what recordings have in common


def archive_of(case):
    return FOLDER / f"{case.scripts[0].stem}.tar.xz"


def files_in(archive):
    if not archive.exists():
        return {}
    with tarfile.open(fileobj=io.BytesIO(lzma.decompress(archive.read_bytes()))) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar}


def frozen_cases():
    names = {name.partition("/")[0] for archive in FOLDER.glob("*.tar.xz") for name in files_in(archive)}
    return [EVERY_CASE[name] for name in sorted(names)]


def thaw(case, folder):
    """The paths of the two sides."""
    for name, data in files_in(archive_of(case)).items():
        if name.startswith(f"{case.name}/"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
    return sorted((folder / case.name).iterdir())


def freeze(case):
    archive = archive_of(case)
    files = {name: data for name, data in files_in(archive).items() if not name.startswith(f"{case.name}/")}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        paths = case.record(folder) if case.needs_processes else case.record_here(folder)
        case.check_both_ways(paths)
        names = {scratch: "work", ROOT: "samebits", Path(samebits.__file__).parents[1]: "samebits/src"}
        names |= {sys.prefix: "venv", sysconfig.get_path("stdlib"): "python"}
        places = {str(path): f"{NOWHERE}/{name}" for path, name in names.items()}
        for file in (file for path in paths for file in (sorted(path.iterdir()) if path.is_dir() else [path])):
            files[f"{case.name}/{file.relative_to(folder).as_posix()}"] = _moved(file.read_bytes(), places)
    with tarfile.open(archive, "w:xz", preset=6 | lzma.PRESET_EXTREME) as tar:
        for name, data in sorted(files.items()):
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))


def _moved(recording, places):
    """As if it had been made in other folders."""
    blocks, children = [], {}
    for kind, payload, _ in container.read_blocks(io.BytesIO(recording), "a recording"):
        if kind == container.PROCESS:
            key = payload[: container.PROCESS_KEY_BYTES]
            children[key] = children.get(key, b"") + payload[len(key) :]
        else:
            records = _renamed(msgspec.msgpack.decode(zstandard.decompress(payload)), places)
            blocks.append((kind, _UNCOMPRESSED.compress(msgspec.msgpack.encode(records))))
    blocks += [(container.PROCESS, key + _moved(child, places)) for key, child in children.items()]
    return container.PREAMBLE + b"".join(container.framed(kind, n, data) for n, (kind, data) in enumerate(blocks))


def _renamed(value, places):
    if isinstance(value, list):
        return [_renamed(item, places) for item in value]
    if isinstance(value, dict):
        return {key: _renamed(item, places) for key, item in value.items()}
    if isinstance(value, str):
        longest_first = "|".join(map(re.escape, sorted(places, key=len, reverse=True)))
        return re.sub(longest_first, lambda match: places[match[0]], value)
    return value


if __name__ == "__main__":
    if not sys.argv[1:] or not set(sys.argv[1:]) <= EVERY_CASE.keys():
        sys.exit(f"Name cases to add, of: {' '.join(EVERY_CASE)}")
    for each in sys.argv[1:]:
        freeze(EVERY_CASE[each])
