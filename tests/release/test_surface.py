"""A program written against a release keeps working: nothing that `record.py` listed is gone or has moved."""

import importlib

from tests.release import surface


def test_every_exported_name_imports_from_its_old_path(recorded):
    for module, names in recorded("names.json").items():
        assert [name for name in names if not hasattr(importlib.import_module(module), name)] == [], module


def test_every_flag_is_taken_as_it_was(recorded):
    flags = surface.flags()
    for command, old in recorded("flags.json").items():
        assert {name: flags[command].get(name) for name in old} == old, command


def test_every_json_key_is_printed(recorded):
    for line, old in recorded("keys.json").items():
        assert sorted(set(old) - surface.json_keys(surface.run(line)[1])) == [], line


def breaks(old, new):
    """The old arguments that are gone, have moved or have another default; and new ones that have none."""
    by_position = [argument for argument in old if not argument.startswith("*")]
    new = [f"*{argument}" if f"*{argument}" in old else argument for argument in new]  # its keyword still works
    moved = [first for first, second in zip(by_position, new, strict=False) if first != second]
    required = [argument for argument in new if argument not in old and "=" not in argument and "..." not in argument]
    return [argument for argument in old if argument not in new] + moved + required


def test_functions_and_classes_take_the_same_arguments(recorded):
    objects = surface.public_objects()
    for name, old in recorded("objects.json").items():
        new = surface.describe(objects[name])
        assert breaks(old.get("arguments", []), new.get("arguments", [])) == [], name
        for member, arguments in old.get("members", {}).items():
            assert breaks(arguments, new["members"][member]) == [], f"{name}.{member}"


def test_pickles_still_find_their_classes(recorded):
    objects = surface.public_objects()
    for name, old in recorded("objects.json").items():
        if "module" in old:
            assert getattr(importlib.import_module(old["module"]), name.rpartition(".")[2]) is objects[name]


def test_the_check_of_arguments_sees_each_kind_of_break():
    old = ["model", "on=None", "*trace=False"]
    assert breaks(old, ["model", "on=None", "more=1", "*extra=None", "*trace=False"]) == []
    for new in (old[:2], ["on=None", "model", old[2]], [*old[:2], "*trace=True"], [*old, "*needed"]):
        assert breaks(old, new)
