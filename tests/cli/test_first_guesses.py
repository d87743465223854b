"""What a newcomer types first leads to what works."""

import pytest


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("models --on 16GB,64GB", "gpu:16GB is a card"),
        ("models --on rtx-4080,64GB", "cpu:64GB is RAM"),
        ("models --on mac:32GB", "m4:32GB"),
        ("plan qwen3:30b --on 4090", "did you mean `qwen3-30b-a3b`"),
        ("plan qwen3-8b --users 200 --on h100", "--concurrency"),
        ("plan qwen3-30b-a3b --on m4:32GB", "--stack llama.cpp"),
    ],
)
def test_the_answer_names_what_works(cli, command, words):
    result = cli(*command.split())
    assert result.status != 0
    assert words in " ".join(result.err.split())


def test_llama_cpp_is_not_suggested_to_one_who_named_a_stack(cli):
    assert "llama.cpp" not in cli("plan", "qwen3-30b-a3b", "--on", "m4:32GB", "--stack", "transformers").err
