import numpy as np

import mimo_jax
from mimo_jax.data.overlap import chat_hashes, overlaps, task_hashes
from mimo_jax.data.row_options import RowOptions
from mimo_jax.data.tasks import load_tasks
from mimo_jax.rl.media import MARK, Media
from mimo_jax.rl.types import Task
from mimo_jax.rollout.sources import Source
from mimo_jax.rollout.tasks import read_tasks


def hashed(rows, **options):
    return [task_hashes(task, options.get("prompt_template")) for task in load_tasks(rows, **options)]


def count(held_out, training):
    found = overlaps({"held": held_out}, {"train": training})
    return found["held"].prompts if found else 0


def chat(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def test_the_counts_are_those_of_comparing_every_pair():
    rng = np.random.default_rng(0)
    for _ in range(20):
        held, first, second = (rng.integers(0, 40, 15).tolist() for _ in range(3))
        sets = [hashed([{"question": f"Is {x} odd?"} for x in own]) for own in (held, first, second)]
        found = overlaps({"held": sets[0]}, {"a": sets[1], "b": sets[2]})["held"]
        assert (found.prompts, found.of) == (sum(x in first + second for x in held), 15)
        assert found.found_in == {"a": sum(x in first for x in held), "b": sum(x in second for x in held)}
        at, other = (int(origin.removeprefix("row ")) - 1 for origin in found.example)
        assert held[at] in (first[other], second[other])


def test_a_question_is_found_however_it_is_wrapped():
    held = [{"question": "What is\r\n2 + 2? "}, {"question": "What is 2 + 3?"}]
    rows = [{"question": "What is 2 + 2?"}]
    for training in (
        hashed([{"prompt": "What is 2 + 2?"}]),
        hashed(rows, system_prompt="Be brief."),
        hashed(rows, prompt_template="Solve: {question}"),
        [chat_hashes(chat("What is 2 + 2?", "4", "Are you sure?", "Yes."), "")],
    ):
        assert count(hashed(held), training) == 1
        assert count(hashed(held, prompt_template="{question} Think."), training) == 1


def test_an_accent_is_the_same_composed_or_not():
    assert count(hashed([{"question": "caf\u00e9?"}]), hashed([{"question": "cafe\u0301?"}])) == 1


def test_shared_examples_and_shared_words_about_other_pictures_do_not_count():
    shots = [hashed([{"prompt": chat("1 + 1?", "2", last)}]) for last in ("2 + 2?", "3 + 3?")]
    assert (count(shots[0], shots[1]), count(shots[0], shots[0])) == (0, 1)

    def about(digest):
        turn = {"role": "user", "content": f"{MARK}Which digit?", "media": (Media("image", digest),)}
        return [task_hashes(Task((turn,), None, {}, "row 1"), None)]

    assert (count(about("a"), about("b")), count(about("a"), about("a"))) == (0, 1)


def test_rows_without_a_prompt_are_compared_by_their_columns():
    def row(level):
        return [
            task_hashes(Task(tuple(chat("a.jsonl line 1")), None, {"level": level}, "a.jsonl line 1"), None)
        ]

    assert (count(row(1), row(2)), count(row(1), row(1))) == (0, 1)


def test_an_agents_prompt_counts_only_in_the_same_setting():
    def tasks(split, files, **more):
        rows = [{"task_id": f"{split}{x}", "question": "Fix it.", "files": x, **more} for x in files]
        return [task_hashes(task, None, for_agent=True) for task in load_tasks(rows)]

    held = tasks("test", "abc", tests="one", source="mine", answer="4", extra_info={"split": "test"})
    assert count(held, tasks("train", "de")) == 0
    # Neither other tests, nor a label, nor a column that only one side has makes the task new.
    training = tasks(
        "train", "dc", tests="two", answer="#### 4", extra_info={"split": "train"}, pass_rate=0.5
    )
    found = overlaps({"held": held}, {"train": training})["held"]
    assert (found.prompts, found.example) == (1, ("row 3", "row 2"))
    # A transcript shows no setting, so its prompt alone decides.
    assert count(held, [chat_hashes(chat("Fix it.", "Done."), "")]) == 3


def test_the_shipped_crashes_share_prompts_but_no_task():
    source = Source("main", own := mimo_jax.load_config("crash").mixture["main"])
    train, test = (
        read_tasks(x, "train", source.agents, RowOptions()) for x in (own.data.train, own.data.eval)
    )

    def repeated(held_out, for_agent):
        return count(*([task_hashes(task, None, for_agent) for task in x] for x in (held_out, train)))

    assert repeated(test, False) > 0 and repeated(test, True) == 0
    assert repeated([*test, *train[5:8]], True) == 3
