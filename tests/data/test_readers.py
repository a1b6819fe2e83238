import csv
import gzip
import io
import json
import random
import threading

import pyarrow
import pytest
from pyarrow import parquet

from mimo_jax.data.choices import choices_in
from mimo_jax.data.messages import is_chat
from mimo_jax.data.parquet import parquet_rows
from mimo_jax.data.python_text import python_literal
from mimo_jax.data.readers import read_rows
from mimo_jax.envs.fields import structure
from mimo_jax.errors import UserError

ROWS = [{"question": 'Café "A", B;\nC\u2028D?', "answer": "02134"}, {"question": "Two", "answer": "2"}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(rows, delimiter=",", **options):
    out = io.StringIO()
    writer = csv.DictWriter(out, list(rows[0]), delimiter=delimiter, lineterminator="\n", **options)
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_rows(str(tmp_path / name))

    return read


def values(rows):
    return [row.values for row in rows]


SAVERS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: f"\n  \n{text}\n\n".encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}
FILES = [
    ("a.jsonl", JSONL),
    ("a.json", JSONL),
    ("a.txt", JSONL),
    ("a.json", json.dumps(ROWS, indent=2)),
    ("a.jsonl", json.dumps(ROWS)),
    ("a.csv", table(ROWS)),
    ("a.CSV", table(ROWS, ";")),
    ("a.csv", table(ROWS, "\t", quoting=csv.QUOTE_ALL)),
    ("a.tsv", table(ROWS, "\t")),
]


@pytest.mark.parametrize("saver", SAVERS)
def test_every_way_of_saving_reads_the_same(read, saver):
    for name, text in FILES:
        assert values(read(name + ".gz" * (saver == "gzip"), SAVERS[saver](text))) == ROWS, name


def test_parquet(read, tmp_path):
    parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    rows = read_rows(tmp_path / "a.parquet")
    assert values(rows) == ROWS
    assert rows[1].origin == "a.parquet row 2"
    with pytest.raises(UserError, match="not a whole Parquet file"):
        read("b.parquet", (tmp_path / "a.parquet").read_bytes()[:-9])


def test_parquet_is_read_on_the_callers_thread_as_one_of_arrows_can_abort_the_exit():
    class Watched(io.BytesIO):
        def read(self, size):
            threads.add(threading.get_ident())
            return super().read(size)

    threads, saved = set(), io.BytesIO()
    parquet.write_table(pyarrow.Table.from_pylist(ROWS), saved, row_group_size=1)
    assert values(parquet_rows(Watched(saved.getvalue()), "a.parquet")) == ROWS
    assert threads == {threading.get_ident()}


@pytest.mark.parametrize(
    "text",
    [
        ' q , a \n "x, y" , 1 \n',
        "sep=;\nq;a\nx, y;1",
        'q,a,,\n,,,\n"x, y",1,,\n',
        ";\nq;a\nq;a\nx, y;1\n",
    ],
)
def test_untidy_tables(read, text):
    assert values(read("a.csv", text)) == [{"q": "x, y", "a": "1"}]


def test_random_tables_round_trip(read):
    rng = random.Random(0)
    for _ in range(200):
        cells = ["".join(rng.choices('ab ,;\t|"\n', k=rng.randrange(9))) for _ in range(6)]
        rows = [{"n": "1", "a": a, "b": b} for a, b in zip(cells[:3], cells[3:], strict=True)]
        expected = [{key: cell if cell.strip() else None for key, cell in row.items()} for row in rows]
        delimiter = rng.choice(",;\t|")
        assert values(read("a.csv", table(rows, delimiter, quoting=csv.QUOTE_ALL))) == expected
        for row, read_back in zip(rows, values(read("a.csv", table(rows, delimiter))), strict=True):
            for key, cell in row.items():
                is_quoted = bool({delimiter, '"', "\n"} & {*cell})
                assert read_back[key] == (cell if is_quoted and cell.strip() else cell.strip() or None)


def test_raw_text_keeps_the_white_space_that_pandas_and_spreadsheets_do_not_quote(read):
    rows = [
        {"prompt": "The sky is", "completion": " blue"},
        {"prompt": "def one():\n", "completion": "    return 1"},
        {"prompt": "Answer: ", "completion": "4"},
    ]
    assert values(read("a.csv", table(rows))) == rows
    assert values(read("a.csv", "prompt , completion\n2+2=   , 4")) == [{"prompt": "2+2=", "completion": "4"}]
    assert values(read("a.csv", "prompt,answer\n2+2=, 4 ")) == [{"prompt": "2+2=", "answer": "4"}]


def test_long_cells(read):
    limit, rows = csv.field_size_limit(), [{"q": "x, " * 300_000 + "x"}]
    assert values(read("a.csv", table(rows))) == rows
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize("encode", [json.dumps, repr])
def test_messages_in_cells_are_decoded_and_other_brackets_are_not(read, encode):
    chat, model = [{"role": "user", "content": "Hi"}], {"ground_truth": "3"}
    [row] = read("a.csv", table([{"prompt": encode(chat), "reward_model": encode(model), "a": "[1, 2]"}]))
    assert row.values == {"prompt": chat, "reward_model": model, "a": "[1, 2]"}
    assert row.get("Reward Model.ground_truth") == "3"


@pytest.mark.parametrize("quoted", ["“{}”", "‘{}’", "„{}“", "”{}”", "« {} »"])
def test_json_in_curly_quotes_is_refused_by_name(read, quoted):
    role, user, content, hi = map(quoted.format, ("role", "user", "content", "Hi"))
    chat, message = f"[{{{role}: {user}, {content}: {hi}}}]", "not valid JSON; put straight quotes"
    with pytest.raises(UserError, match=f"line 2: column 'question' .* {message}"):
        read("a.csv", table([{"question": chat}]))
    assert is_chat(chat) and is_chat(chat.replace("role", "from"))  # As text in a file of any format.
    with pytest.raises(UserError, match=message):
        choices_in(f"[{user}, {hi}]", "choices")
    with pytest.raises(UserError, match=message):
        structure(*read("a.csv", table([{"tests": f"{{{role}: {hi}}}"}])), "tests")


def test_curly_quotes_in_prose_and_inside_json_stay(read):
    prose = ["“role”: a part", "[“role”: sic] he wrote", "[{“a”, “b”}] is a list", "{“role”}", "[A] so: “x”"]
    rows = [{"question": text} for text in prose]
    assert values(read("a.csv", table(rows))) == rows and not any(map(is_chat, prose))
    assert choices_in(prose[-1], "choices").items == prose[-1:]
    chat = [{"role": "user", "content": "Say: “it’s”"}]
    assert values(read("a.csv", table([{"q": json.dumps(chat, ensure_ascii=False)}]))) == [{"q": chat}]


def test_origins_count_the_lines_of_the_file(read):
    assert [row.origin for row in read("a.jsonl", "\n{}\n\n{}\n")] == ["a.jsonl line 2", "a.jsonl line 4"]
    assert [row.origin for row in read("a.csv", 'q\n"1\n2"\n\n3')] == ["a.csv line 2", "a.csv line 5"]
    assert [row.origin for row in read("a.json", "[{}, {}]")] == ["a.json row 1", "a.json row 2"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "", "has no rows"),
        ("a.json", "[]", "has no rows"),
        ("a.csv", "q,a\n", "has no rows"),
        ("a.jsonl", '{"q": 1}\n{"q": 2\n{"q": 3}\n', "a.jsonl line 2 is not valid JSON"),
        ("a.json", '[\n{"q": 1},\n{"q": oops}\n]', "a.json line 3 is not valid JSON"),
        ("a.jsonl", '{"q": 1}\n[1]\n', "a.jsonl line 2 is .*not an object"),
        ("a.jsonl", '{"q": 1}\n[]\n', "a.jsonl line 2 is .*not an object"),
        ("a.jsonl", '{"q": 1, "q": 2}', "line 1 .*'q' occurs twice"),
        ("a.jsonl", b'{"q": 1}\n{"q": "caf\xe9"}', "line 2 is not UTF-8"),
        ("a.jsonl.gz", gzip.compress(b"{}" * 99)[:-6], "is damaged or cut off"),
        ("a.csv", "q,a\nx,1\nx, y,2\n", "a.csv line 3 has 3 cell"),
        ("a.csv", "q,a\nx\n", "a.csv line 2 has 1 cell"),
        ("a.csv", 'q,a\n"x,1\ny,2\n"z",3\n', "a.csv line 2 has a stray or unclosed quote"),
        ("a.csv", "q,Q\n1,2\n", "names the column 'Q' twice"),
        ("a.csv", 'q\n"[{""role"": oops"', "line 2: column 'q' .* not valid JSON"),
        ("a.csv", "q,images\nx,\"['a.png'\n 'b.png']\"", "column 'images' .* not valid JSON"),
        ("a.csv", "q,reward_model\nx,{'ground_truth': ['1' '2']}", "column 'reward_model' .* not valid JSON"),
        ("a.xlsx", b"PK\x03\x04", "save it as CSV"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_broken_files_name_the_place(read, name, content, message):
    with pytest.raises(UserError, match=message):
        read(name, content)


def test_a_python_literal_may_hold_quotes_and_spaces_inside_a_string(read):
    (row,) = read("a.tsv", "q\treward_model\nx\t{'ground_truth':[\"'1' '2'\", '3']}")
    assert row.get("reward_model") == {"ground_truth": ["'1' '2'", "3"]}


@pytest.mark.parametrize("gap", ["", " ", "\n\t", " \\\n", " r", " U", "\nRb"])
@pytest.mark.parametrize("quote", ["'", '"', "'''"])
def test_adjacent_strings_are_refused_however_they_are_written(gap, quote):
    first = "b" * gap.endswith("b") + f"{quote}a{quote}"
    assert python_literal(f"[{first},{gap}{quote}b{quote}]")[1] in ("b", b"b")
    with pytest.raises(ValueError, match="not one literal"):
        python_literal(f"[{first}{gap}{quote}b{quote}]")


def test_deep_nesting_is_refused(read):
    with pytest.raises(UserError, match="line 1"):
        read("a.json", "[" * 200_000)


@pytest.mark.parametrize(
    "title",
    [
        "Arithmetic\n",
        "Arithmetic,\n\n",
        "Sums, March 2024\n",
        '"Sums; a, b"\n# Exported: today\n',
        "Sums;;\n;;\n",
    ],
)
@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_title_above_the_header_is_passed_over(read, title, delimiter):
    rows = read("a.csv", title + table(ROWS, delimiter))
    assert values(rows) == ROWS
    assert rows[0].origin == f"a.csv line {title.count(chr(10)) + 2}"


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("Sums\nq;gold\nx, y;1\n", [{"q": "x, y", "gold": "1"}]),
        ("Sums\nprompt\nx\n", [{"prompt": "x"}]),
        ("prompt\nx, y\nz\n", [{"prompt": "x, y"}, {"prompt": "z"}]),
        ("word\nx\ny\n", [{"word": "x"}, {"word": "y"}]),
        ("word,gold\nquestion,Frage\n", [{"word": "question", "gold": "Frage"}]),
        ("question\nprompt\n", [{"question": "prompt"}]),
    ],
)
def test_the_header_is_found_and_no_row_is_taken_for_it(read, text, rows):
    assert values(read("a.csv", text)) == rows


@pytest.mark.parametrize(
    ("text", "message"), [("question\nx,1\n", "line 2 has 2 cell"), ("```\nprompt\nx\n```", "Markdown fence")]
)
def test_a_doubtful_table_is_refused(read, text, message):
    with pytest.raises(UserError, match=message):
        read("a.csv", text)
