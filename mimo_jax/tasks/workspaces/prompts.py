"""The prompts for building workspaces. Their examples are valid data, which the tests run."""

import json

MAX_FILES, MAX_PROGRAMS = 12, 4

PLAN_EXAMPLE = {
    "scenario": "The front desk of a small lending library.",
    "facts": ["Noor Haddad borrowed book 7, which is 4 days late.", "A late book costs $0.50 a day."],
    "files": [{"path": "rules/fines.md", "contents": "The fine for each day."}],
    "software": [{"name": "loans", "tables": ["loans"], "contents": "Loans and their fines."}],
}
FILE_EXAMPLE = {"text": "# Fines\n\nA late book costs $0.50 a day.\n"}
PROGRAM_EXAMPLE = {
    "description": "Loans and their fines.",
    "schema": "CREATE TABLE loans (book INTEGER PRIMARY KEY, member TEXT, days_late INTEGER, fine REAL)",
    "rows": {
        "loans": [
            {"book": 7, "member": "Noor Haddad", "days_late": 4},
            {"book": 9, "member": "Tom Reyes", "days_late": 1},
        ]
    },
    "operations": [
        {
            "name": "list_loans",
            "description": "Lists a member's loans, or else all.",
            "parameters": {"member": {"type": "string", "optional": True}},
            "sql": "SELECT * FROM loans WHERE member = coalesce(:member, member)",
        },
        {
            "name": "charge_fine",
            "description": "Sets a loan's fine, in dollars.",
            "parameters": {"book": "integer", "amount": "number"},
            "errors": [{"unless": "SELECT 1 FROM loans WHERE book = :book", "message": "{book} is not lent"}],
            "sql": "UPDATE loans SET fine = :amount WHERE book = :book",
            "reply": "Charged {amount}.",
        },
    ],
}
TASK_EXAMPLE = {
    "prompt": "Charge Noor Haddad the fine that the rules set.",
    "rubric": [{"text": "The fine is $2.", "sql": "SELECT fine FROM loans WHERE book = 7", "equals": 2}],
    "may_change": [{"table": "loans", "where": "book = 7", "update": ["fine"]}],
    "reference": {
        "calls": [
            {"name": "list_loans", "arguments": {"member": "Noor Haddad"}},
            {"name": "charge_fine", "arguments": {"book": 7, "amount": 2}},
        ],
        "answer": "Charged $2.00.",
    },
}
_FORM = "End your reply with JSON of this form:\n"

PLAN = f"""Plan a workspace in which an agent will do realistic office work for the request below. It has \
up to {MAX_FILES} text files, and up to {MAX_PROGRAMS} mock programs that keep their state in SQLite tables. \
Others will write each part from your plan alone, so put every name, number and date that two parts share \
under "facts". Relate the parts, so that a task must combine several. Names of programs and tables are \
letters, digits and underscores, and no two are the same. Make it unlike the earlier scenarios.
{_FORM}{json.dumps(PLAN_EXAMPLE)}"""

FILE = f"""Write the whole text of the file named under "part", following the plan and all its facts. If \
there are problems below, mend them.
{_FORM}{json.dumps(FILE_EXAMPLE)}"""

PROGRAM = f"""Write the mock program named under "part", following the plan and all its facts. If there \
are problems below, mend them. Create exactly its planned tables, in SQLite, and use no others. Fill them \
with realistic rows, some of them near misses. Give it the operations that such a program has, for reading \
and for writing, with names that no other program would use.
A parameter's type is string, integer, number, boolean or array (read one with json_each); it may have a \
"description", an "enum", a "default", or be "optional". "sql" is a statement or a list of them, with \
parameters as :name. An error is given "if" its query finds a row, or "unless" it does. The last statement's \
rows are the result, or else "reply". Use neither the clock nor random numbers.
{_FORM}{json.dumps(PROGRAM_EXAMPLE)}"""

REVIEW = f"""Review the workspace below. Look for names, numbers, dates and references that disagree between \
its parts or with the plan's facts, and for sums that do not add up. Name the one file or program to mend \
for each problem. If there is none, give an empty list.
{_FORM}{json.dumps({"problems": [{"part": "rules/fines.md", "problem": "The fine should be $0.50."}]})}"""

TASK = f"""Write a task for an agent in the workspace below, unlike the earlier tasks. The agent can read \
and write the files and call the operations, but sees neither the tables nor the rubric. The task must need \
facts from several parts, have one right outcome, and not give that outcome away.
Each rubric item is one thing that is false before the work and true after it. It looks at one of: "sql" (a \
query), "file" (a path), or "answer": true (the last reply). It asks for: "equals" (for a query: a value, or \
a list of rows); "number" (the text's last number); "json"; "csv" (a list of objects); or "contains" (a list \
of phrases), together with "lacks" (the wrong candidates) or "max_words".
All that "may_change" does not list must stay untouched, except the rubric's files. An entry is {{"file": \
pattern}}, or a "table" and a "where" with "update" (columns), "insert" (a number of rows) or "delete": true.
The reference does the task: "calls", "files" (text by path) and an "answer".
{_FORM}{json.dumps(TASK_EXAMPLE)}"""

JUDGED_ITEMS = """For content that is open-ended, give an item "judge": true and no condition: a model will \
then rule on whether its "text" is true of what it looks at."""
