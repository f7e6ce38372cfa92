"""The library's modules use only those below them, and no two files import each other by any route."""

import graphlib
import re
from pathlib import Path

import pytest

from harness import ROOT

SOURCE = ROOT / "src"
FOLDERS = sorted(file.parent for file in SOURCE.rglob("mod.rs") if "tests" not in file.parts)


def expand(tree):
    """Gives each path in a `use` tree, such as `a::{b, c::{d, e}}`."""
    while match := re.search(r"([\w:]*)\{([^{}]*)\}", tree):
        leaves = ",".join(match[1] + leaf for leaf in match[2].split(",") if leaf)
        tree = tree[: match.start()] + leaves + tree[match.end() :]
    return [path.split("::") for path in tree.split(",")]


def code(file):
    return re.sub(r"//.*|#\[cfg\(test\)\]\nmod tests \{(?s:.*)", "", file.read_text())


def paths(text):
    trees = (re.sub(r"\s+as \w+|\s", "", tree) for tree in re.findall(r"\buse ([^;]+);", text))
    return [path for tree in trees for path in expand(tree)] + [
        path.split("::") for path in re.findall(r"\b(?:crate|super)(?:::\w+)+", text)
    ]


def absolute(file, path):
    module = [part for part in file.relative_to(SOURCE).with_suffix("").parts if part != "mod"]
    ups = path.count("super")
    return path[1:] if path[0] == "crate" else module[: len(module) - ups] + path[ups:]


def imports(folder: Path):
    """For each module in the folder, the others there that it uses. A name that the folder exports counts too."""
    prefix = list(folder.relative_to(SOURCE).parts)
    modules = {entry.stem: entry for entry in folder.iterdir() if entry.stem not in ("mod", "lib", "tests")}
    homes = {name: name for name in modules}
    for index in folder.glob("mod.rs"):
        homes |= {path[-1]: path[0] for path in paths(code(index)) if path[0] in modules}

    def used(module):
        files = [module] if module.is_file() else [file for file in module.rglob("*.rs") if "tests" not in file.parts]
        found = (absolute(file, path) for file in files for path in paths(code(file)))
        return {homes.get(path[len(prefix)]) for path in found if path[:-1][: len(prefix)] == prefix and path}

    return {name: used(module) - {name, None} for name, module in modules.items()}


def test_each_layer_uses_only_those_below_it():
    table = re.findall(r"^//! \| (\[.*?) \|", (SOURCE / "lib.rs").read_text(), re.MULTILINE)
    layers = re.findall(r"`(\w+)`", " ".join(table))
    used = imports(SOURCE)
    assert sorted(layers) == sorted(used)
    assert "stream" in used["connection"]
    assert {layer: above for at, layer in enumerate(layers) if (above := used[layer] & set(layers[:at]))} == {}


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: str(folder.relative_to(SOURCE)))
def test_no_modules_import_each_other(folder):
    used = imports(folder)
    assert sorted(graphlib.TopologicalSorter(used).static_order()) == sorted(used)


def test_poll_select_and_epoll_know_a_socket_only_by_its_trait():
    waits = [SOURCE / "readiness" / "poll.rs", SOURCE / "readiness" / "select.rs", SOURCE / "connection" / "waiters.rs"]
    waits += [*(SOURCE / "readiness" / "epoll").rglob("*.rs"), *(SOURCE / "connection" / "epoll").rglob("*.rs")]
    assert any("Pollable" in code(file) for file in waits)
    insides = re.compile(r"\b(?:Connection|Stream|Tracked|Io)\b|\.(?:io|stream|ownership|update|claim)\b(?!\(socket)")
    assert {file.name: found for file in waits if (found := insides.findall(code(file)))} == {}
