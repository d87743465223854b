"""Rules of the design that an import contract cannot state."""

import ast
from collections import defaultdict
from pathlib import Path

import shardwise

SOURCE = Path(shardwise.__file__).parent
TREES = {path.relative_to(SOURCE).as_posix(): ast.parse(path.read_text()) for path in SOURCE.rglob("*.py")}
NODES = [(name, node) for name, tree in TREES.items() for node in ast.walk(tree)]
DEGREES = {"dp", "tp", "pp", "cp", "ep", "dp_replicate", "dp_shard"}


def test_a_class_name_has_one_meaning():
    homes = defaultdict(list)
    for name, node in NODES:
        if isinstance(node, ast.ClassDef):
            homes[node.name.lstrip("_")].append(name)
    assert {name: files for name, files in homes.items() if len(files) > 1} == {}


def test_only_the_layout_multiplies_degrees():
    def is_degree(node):
        return isinstance(node, ast.Attribute) and node.attr in DEGREES

    products = [
        f"{name}:{node.lineno}"
        for name, node in NODES
        if isinstance(node, ast.BinOp)
        and isinstance(node.op, ast.Mult)
        and is_degree(node.left)
        and is_degree(node.right)
    ]
    assert [place for place in products if not place.startswith("spec/layout.py")] == []


def test_private_names_of_transformers_stay_in_one_module():
    def private_names(node):
        name = node.attr if isinstance(node, ast.Attribute) else node.value if isinstance(node, ast.Constant) else None
        return {name} if isinstance(name, str) and name.startswith("_") and not name.startswith("__") else set()

    gathered = {each for name, node in NODES if name == "modeling/compat.py" for each in private_names(node)}
    gathered -= {"_grouped_mm"}  # an operator of torch's has this name too
    assert "_attn_implementation" in gathered
    assert {name for name, node in NODES if private_names(node) & gathered} == {"modeling/compat.py"}
