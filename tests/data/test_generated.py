import collections
import re

from mimo_jax.data.readers import read_rows
from mimo_jax.data.tasks import load_tasks
from mimo_jax.envs.verifiers import VERIFIERS


def test_stock_problems_are_worked_rightly_and_held_out_by_their_numbers():
    train, test = (load_tasks("generated:stock", split=split) for split in ("train", "test"))
    problems = set()
    for task in train + test:
        question = task.prompt[-1]["content"]
        total, changes = int(re.search(r"\d+", question)[0]), re.findall(r"(\d+) are (\w+)", question)
        added = ("delivered", "returned", "baked", "rescued", "admitted", "bought")
        changes = [int(count) if verb in added else -int(count) for count, verb in changes]
        problems.add((total, *changes))
        for change, line in zip(changes, task.answer.splitlines()[1:-1], strict=True):
            assert f" {total} {'+' if change > 0 else '-'} {abs(change)} = {total + change} " in line
            total += change
        assert total > 1 and task.answer.endswith(f"\n#### {total}")
    assert (len(test), len(problems)) == (256, len(train) + 256)
    assert [VERIFIERS["number"](str(guess), task.answer) for guess in (total, total + 1)] == [1, 0]


def test_a_stock_answers_words_cannot_be_told_from_their_positions():
    def position(word, text):  # A token for each digit, word and mark, as in SmolLM2.
        return re.findall(r"\d|[A-Za-z]+|\S", text).index(word)

    tasks = load_tasks("generated:stock", split="test")
    for word in ("Tuesday", "Wednesday", "Thursday", "#"):
        from_answer = [position(word, task.answer) for task in tasks]
        assert max(collections.Counter(from_answer).values()) < 0.4 * len(tasks), word
    assert len({len(task.prompt[-1]["content"].split()) for task in tasks}) > 3


def test_the_working_is_a_merge_sorts_and_only_the_result_is_rewarded():
    train = [row.values["question"] for row in read_rows("generated:working")]
    test = load_tasks("generated:working", split="test")
    assert len({*train, *(task.prompt[-1]["content"] for task in test)}) == len(train) + 256
    shown = set()
    for task in test:
        question, (working, result) = task.prompt[-1]["content"], task.answer.split("=")
        shown.add(len(working.split()))
        for run, line in zip((16, 4, 2, 1), [result, *reversed(working.split())], strict=False):
            assert [*line] == [x for at in range(0, 10, run) for x in sorted(question[at : at + run])]
        assert [VERIFIERS["number"](x, task.answer) for x in (f"1 2={result}", f"{result}=1")] == [1, 0]
    assert shown == {0, 1, 2, 3}
