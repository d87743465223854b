"""Asks the command about published runs."""

import json


def published_answers(cli, file, folder):
    """Yield each run without a caveat, and the answer for it. That is None if the question is refused."""
    for row in map(json.loads, file.read_text().splitlines()):
        if "caveat" not in row:
            (folder / "config.json").write_text(json.dumps(row["config"]))
            result = cli("estimate", folder, *row["flags"].split(), "--json")
            yield row, result.json if result.status < 2 else None


def errors_of(row, answer):
    measured = (key for key in row.keys() & answer.keys() if key.endswith(("_bytes", "_tokens", "_second", "_seconds")))
    return {key: (answer[key] or 0) / row[key] - 1 for key in measured}


def published_errors(cli, file, folder):
    for row, answer in published_answers(cli, file, folder):
        yield from ((row, key, error) for key, error in errors_of(row, answer).items())
