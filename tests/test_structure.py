"""Rules for the source as a whole, read without importing it."""

import ast
import functools
import graphlib
import re

import pytest
from support import ROOT

SOURCE = ROOT / "src" / "samebits"


@functools.cache
def modules_under(folder):
    """Syntax trees by dotted name."""
    names = {path: path.relative_to(folder.parent).with_suffix("").parts for path in folder.rglob("*.py")}
    return {".".join(parts).removesuffix(".__init__"): ast.parse(path.read_bytes()) for path, parts in names.items()}


def imported(tree, modules):
    """Imports inside functions and for type checking count too: they hide a cycle, and do not mend it."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            members = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (member if member in modules else node.module for member in members)


def cycle_in(modules):
    imports = {name: set(imported(tree, modules)) & modules.keys() - {name} for name, tree in modules.items()}
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return None


def test_the_source_has_no_import_cycle():
    assert cycle_in(modules_under(SOURCE)) is None


@pytest.mark.parametrize(
    "back",
    ["def thing():\n    from p.x import a", "if TYPE_CHECKING:\n    import p.x.a", "from p import __version__"],
    ids=["in a function", "for types", "through the top"],
)
def test_a_cycle_across_packages_is_found(back):
    sources = {"p": "from p.x.a import api", "p.x": "", "p.x.a": "from p.y.b import thing", "p.y": "", "p.y.b": back}
    assert set(cycle_in({name: ast.parse(text) for name, text in sources.items()})) >= {"p.x.a", "p.y.b"}


def prose_in(tree):
    """Texts of several words, apart from docstrings, errors, notes of progress and lists of names."""
    match tree:
        case ast.Raise() | ast.Expr(ast.Constant()) | ast.Call(ast.Name("say") | ast.Attribute(attr="split")):
            return
        case ast.Constant(str(text)) if re.search(r"(\b[a-z]+,? ){3}[a-z]", text):
            yield text
    for child in ast.iter_child_nodes(tree):
        yield from prose_in(child)


def test_what_finds_and_measures_leaves_the_words_to_the_reports():
    replay = "|".join(("choices", "judge", "outcome", "run", "tally"))  # the others refuse, and say why
    wordless = rf"samebits\.(analysis\.(?!diff$).*|numerics.*|experiments\.(suspects|replay\.({replay})))"
    modules = modules_under(SOURCE)
    for name in filter(re.compile(wordless).fullmatch, modules):
        assert not list(prose_in(modules[name])), name
        assert not [each for each in imported(modules[name], modules) if each.startswith("samebits.reports")], name
    assert list(prose_in(modules["samebits.reports.replay_findings"]))
