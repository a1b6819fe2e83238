"""Set-up, interaction, reward and clean-up, with a scripted engine."""

import contextlib
import functools
import io
import json
import threading
import urllib.error
import urllib.request

import numpy as np
import openai
import pytest
from support.agents import STOP, at_once, roll_out, source, trained_turns
from support.chats import chat_tokenizer

from mimo_jax import plugins
from mimo_jax.errors import InfrastructureError, UserError
from mimo_jax.losses.policy import policy_examples
from mimo_jax.report.rollouts import read_rollouts, write_rollouts
from mimo_jax.rollout.statistics import agent_metrics, rollout_metrics

SOURCE = '''
import contextlib, threading
import mimo_jax

events, release = [], threading.Event()
agent = None

def function(row, base_url, api_key, messages, tools):
    return agent(row=row, base_url=base_url, api_key=api_key, messages=messages, tools=tools)

class Counter(mimo_jax.Environment):
    @contextlib.contextmanager
    def start(self, task):
        total = []

        def add(n: int) -> int:
            """Adds."""
            if n == 13:
                raise mimo_jax.InfrastructureError("the counter is down")
            if n == 99:
                release.wait()
            total.append(100 // n and n)
            return sum(total)

        events.append("start")
        try:
            yield mimo_jax.Episode(lambda answer: sum(total) == task.answer, [mimo_jax.tool(add)])
        finally:
            events.append("end")

    def compare(self, task, verdicts):
        events.append(len(verdicts))
        return verdicts

class Fragile(mimo_jax.Environment):
    @contextlib.contextmanager
    def start(self, task):
        answers = []

        def grade(answer):
            answers.append(answer)
            if answer == "hang":
                release.wait()
            return mimo_jax.Verdict(float(answer), passed=answer == "1")

        yield mimo_jax.Episode(grade)
        if answers == ["0.25"]:
            raise OSError("cannot clean up")

    def compare(self, task, verdicts):
        if any(verdict.reward == 0.125 for verdict in verdicts):
            release.wait()
        return [mimo_jax.Verdict(verdict.reward, reasons=verdict.reasons) for verdict in verdicts]
'''
ROW = {"prompt": "Reach 3", "answer": 3}


def add(n):
    return f"<tool_call><function=add><parameter=n>{n}</parameter></function></tool_call>"


def adding(*numbers):
    """Member m adds `numbers[m]` three times."""
    return lambda text, member: add(numbers[member]) if text.count("<|assistant|>") <= 3 else "Done"


def replying(*replies):
    return lambda text, member: replies[member]


@contextlib.contextmanager
def loaded(folder):
    (folder / "own.py").write_text(SOURCE)
    module = plugins.load_module(folder / "own.py")
    module.env, module.spec = f"{folder}/own.py:Counter", f"{folder}/own.py:function"
    module.fragile = f"{folder}/own.py:Fragile"
    try:
        yield module
    finally:
        module.release.set()


@pytest.fixture
def own(tmp_path):
    with loaded(tmp_path) as module:
        yield module


@pytest.fixture(scope="module")
def spoilt(tmp_path_factory):
    """Groups in which the policy breaks or hangs something, by that thing; and what they "printed"."""

    def first_adds(number):
        return lambda text, m: add(3 if m else number) if text.count("<|assistant|>") == 1 else "Done"

    def group(env, script, n, **limit):
        return functools.partial(roll_out, source(env, **limit), script, [ROW], n)

    with loaded(tmp_path_factory.mktemp("spoilt")) as own, contextlib.redirect_stderr(io.StringIO()) as err:
        answers = replying("1", "-1", "no number", "hang", "0.25")
        plays = {
            "broken tool": group(own.env, first_adds(0), 2, stall_seconds=2),
            "hung tool": group(own.env, first_adds(99), 2, stall_seconds=2),
            "grader": group(own.fragile, answers, 5, stall_seconds=2),
            "every grader": group(own.fragile, replying("hang", "hang"), 2, stall_seconds=2),
            "comparison": group(own.fragile, replying("1", "0.125"), 2, stall_seconds=2),
            "time": group(own.env, adding(99), 1, seconds=2),
        }
        return at_once(plays) | {"printed": err.getvalue()}


def client(base_url, api_key, **_):
    return openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=0, _strict_response_validation=True)


def ask(work, text="Go", **options):
    with client(**work) as api:
        return api.chat.completions.create(
            model="any", messages=[{"role": "user", "content": text}], **options
        )


def test_a_group_shares_a_harness_and_trains_on_just_what_was_sampled(own):
    samples, engine = roll_out(source(own.env), adding(1, 2), [ROW] * 5, n=2)
    assert [sample.harness for sample in samples] == ["bash", "coder", "lead", "plain", "bash"]
    assert [[s.reward for s in sample.sequences] for sample in samples] == [[1, 0]] * 5
    assert trained_turns(samples) == sorted(engine.sampled)
    assert own.events.count("start") == own.events.count("end") == 10 and own.events.count(2) == 5
    metrics = agent_metrics(samples)
    assert (metrics["agent/turns"], metrics["agent/contexts"], metrics["harness/lead/reward"]) == (4, 1, 0.5)
    keys = [tuple(request.key(place)) for request in engine.requests for place in range(request.n)]
    assert len(set(keys)) == len(keys) == 40


def test_evaluation_has_harnesses_of_its_own(own):
    agents = source(own.env, eval_harnesses=("ide",))
    assert roll_out(agents, adding(1), [ROW], purpose="evaluation")[0][0].harness == "ide"


def test_a_failure_has_no_reward_and_takes_no_loss(own, capsys):
    (sample,), _ = roll_out(source(own.env), adding(1, 13, 0, 2), [ROW], n=4)
    assert [s.reward for s in sample.sequences] == [1, None, 0, 0]
    assert sample.sequences[1].failure == "the counter is down"
    assert (rollout_metrics([sample])["reward"], rollout_metrics([sample])["failure_ratio"]) == (1 / 3, 0.25)
    assert [e.values["sequence_ids"][0] for e in policy_examples(sample, 0, np.ones(1), 0)] == [0, 2, 3]
    assert own.events.count("end") == 4 and "1 of 4 rollouts failed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("tool", "cause"),
    [
        ("broken tool", "the tool add raised ZeroDivisionError"),
        ("hung tool", "the tool add did not end within agent.stall_seconds"),
    ],
)
def test_breaking_or_hanging_a_tool_excuses_nothing(spoilt, tool, cause):
    (sample,), _ = spoilt[tool].result()
    assert [(s.reward, s.scores["agent/tool_failed"]) for s in sample.sequences] == [(0, 1), (1, 0)]
    assert cause in sample.sequences[0].reasons[0] and cause in spoilt["printed"]
    assert sample.sequences[0].contexts[0].messages[-2]["content"].startswith("Error: add failed with")


def test_breaking_or_hanging_the_grader_earns_the_groups_lowest_reward(spoilt):
    (sample,), _ = spoilt["grader"].result()
    assert [s.reward for s in sample.sequences] == [1, -1, -1, -1, 0.25]
    assert [s.scores["agent/grading_failed"] for s in sample.sequences] == [0, 0, 1, 1, 0]
    assert "cannot clean up" in sample.sequences[4].reasons[0]


def test_a_grader_that_hangs_for_all_is_the_infrastructures(spoilt):
    with pytest.raises(UserError, match=r"all 2 rollouts failed.*grading did not end"):
        spoilt["every grader"].result()


def test_hanging_the_comparison_leaves_each_its_own_reward(spoilt):
    (sample,), _ = spoilt["comparison"].result()
    assert [s.reward for s in sample.sequences] == [1, 0.125]


def test_a_comparison_changes_no_pass(own):
    (sample,), _ = roll_out(source(own.fragile), replying("1", "0.75"), [ROW], n=2)
    assert [(s.reward, s.passed) for s in sample.sequences] == [(1, True), (0.75, False)]


def test_crashing_the_users_agent_excuses_nothing(own):
    own.agent = lambda **work: str(json.loads(ask(work).choices[0].message.content))
    (sample,), _ = roll_out(source(own.fragile, function=own.spec), replying("1", ".0"), [ROW], n=2)
    assert [(s.reward, s.scores["agent/crashed"]) for s in sample.sequences] == [(1, 0), (0, 1)]


@pytest.mark.parametrize("template", [None, "{% for m in messages %}{{m.content}}{% endfor %}:"])
@pytest.mark.parametrize("external", [False, True])
def test_an_environment_grades_the_answer_and_never_the_reasoning(own, template, external):
    def agent(**work):
        reply = ask(work).choices[0].message
        thought = getattr(reply, "reasoning_content", None)
        return f"<think>{thought}</think>{reply.content or ''}" if thought else reply.content

    own.agent, tokenizer = agent, chat_tokenizer(template) if template else None
    row = {"prompt": "No commas", "instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]}
    script = replying(
        "<think>a, b</think>Cats sleep all day",
        "<think>Cats sleep all day</think>",
        "<think>Cats sleep all day",
    )
    agents = source("following", function=own.spec if external else None)
    (sample,), _ = roll_out(agents, script, [row], n=3, tokenizer=tokenizer)
    assert [s.reward for s in sample.sequences] == [1, 0, 0]


def test_when_nothing_has_ever_worked_the_run_stops_with_the_cause(own):
    with pytest.raises(UserError, match=r"all 2 rollouts failed.*row 1: the counter is down"):
        roll_out(source(own.env), adding(13, 13), [ROW], n=2)
    with pytest.raises(UserError, match=r"raise rollout\.max_prompt_tokens"):
        roll_out(source(own.env), adding(1), [ROW], limit=20)


@pytest.mark.parametrize("turns", [3, 2])
def test_out_of_turns_the_work_is_graded_as_it_stands(own, turns):
    (sample,), _ = roll_out(source(own.env, max_turns=turns), adding(1), [ROW])
    (sequence,) = sample.sequences
    assert (len(sequence.generated), sequence.reward) == (turns, turns == 3)
    assert sequence.scores["agent/out_of_budget"] == 1


def test_a_policy_cannot_escape_a_zero_by_using_up_the_time(spoilt):
    (sample,), _ = spoilt["time"].result()
    assert (sample.sequences[0].reward, sample.sequences[0].scores["agent/out_of_time"]) == (0, 1)


@pytest.mark.parametrize("error", [KeyboardInterrupt, UserError("not finite")])
def test_an_interrupted_engine_leaves_no_episode_and_no_thread(own, error):
    def script(text, member):
        if text.count("<|assistant|>") == 2:
            raise error
        return add(1)

    with pytest.raises((KeyboardInterrupt, UserError)):
        roll_out(source(own.env, concurrency=5), script, [ROW] * 4, n=4)
    assert 0 < own.events.count("start") == own.events.count("end") <= 5
    assert "episodes" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize("stream", [False, True])
def test_an_openai_client_drives_a_rollout_with_tools(own, stream):
    def agent(messages, tools, **work):
        with client(**work) as api:
            assert [model.id for model in api.models.list()] == ["policy"]
            while True:
                request = {"model": "gpt", "messages": messages, "tools": [tools[0].schema], "temperature": 0}
                if stream:
                    with api.chat.completions.stream(**request) as events:
                        reply = events.get_final_completion().choices[0].message
                else:
                    reply = api.chat.completions.create(**request).choices[0].message
                if not reply.tool_calls:
                    return 0.25  # The environment's verdict counts, not this.
                result = tools[0].function(**json.loads((call := reply.tool_calls[0]).function.arguments))
                echoed = {"role": "assistant", "content": reply.content, "tool_calls": [call.model_dump()]}
                messages += [echoed, {"role": "tool", "tool_call_id": call.id, "content": str(result)}]

    own.agent = agent
    (sample,), engine = roll_out(source(own.env, function=own.spec), adding(1, 2), [ROW], n=2)
    assert [(s.reward, s.text, len(s.contexts)) for s in sample.sequences] == [(1, "Done", 1), (0, "Done", 1)]
    assert trained_turns([sample]) == sorted(engine.sampled)
    assert {request.sampling.temperature for request in engine.requests} == {1}


def test_each_rollout_has_its_own_key_which_ends_with_it(own):
    addresses, both, first_ended = [], threading.Barrier(2), []

    def status(base_url, api_key):
        request = urllib.request.Request(f"{base_url}/models", headers={"Authorization": f"Bearer {api_key}"})
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
                return response.status
        except urllib.error.HTTPError as error:
            return error.code

    def agent(**work):
        mine = work["base_url"], work["api_key"]
        addresses.append(mine)
        both.wait()
        (other,) = set(addresses) - {mine}
        ask(work)
        statuses = status(*mine), status(mine[0], other[1]), status(*other)
        if both.wait():
            first_ended.append(any(status(*other) == 401 for _ in range(5000)))
        return statuses == (200, 401, 200)

    own.agent = agent
    (sample,), _ = roll_out(source(function=own.spec), lambda *_: "Hi", [ROW], n=2)
    assert [s.reward for s in sample.sequences] == [1, 1] and first_ended == [True]


def test_a_stop_string_and_max_tokens_cut_the_records_with_the_text(own):
    def agent(**work):
        stopped, short = ask(work, stop="w", logprobs=True).choices[0], ask(work, max_tokens=2).choices[0]
        assert (stopped.message.content, stopped.finish_reason) == ("one t", "stop")
        assert (short.message.content, short.finish_reason) == ("on", "length")
        return stopped.logprobs.content[0].logprob

    own.agent, tokenizer = agent, chat_tokenizer()
    (sample,), _ = roll_out(source(function=own.spec), lambda *_: "one two", [ROW])
    context, _ = sample.sequences[0].contexts
    (turn,), kept = context.generated, tokenizer.encode("one tw")
    assert turn.tokens.tolist() == turn.candidates.ids.tolist() == (-turn.logprobs).tolist() == kept
    assert context.routes.ravel().tolist() == [*context.tokens[:-1], -1] and STOP not in kept
    assert sample.sequences[0].reward == -kept[0]


@pytest.mark.parametrize("sent_back", ["", "</act>"])
def test_a_stop_string_stands_once_whether_or_not_the_agent_sends_it_back(own, sent_back):
    def agent(messages, **work):
        with client(**work) as api:
            for _ in range(2):
                reply = api.chat.completions.create(model="any", messages=messages, stop="</act>")
                said = {"role": "assistant", "content": reply.choices[0].message.content + sent_back}
                messages += [said, {"role": "user", "content": "Seen"}]
        return 1

    own.agent = agent
    (sample,), _ = roll_out(source(function=own.spec), lambda *_: "<act>ls</act> more", [ROW])
    (context,) = sample.sequences[0].contexts
    assert chat_tokenizer().spell(context.tokens).count("</act>") == 2


@pytest.mark.parametrize(
    ("harness", "call"),
    [("bash", add("[" * 600 + "]" * 600)), ("script", f"```call\nadd(n={10**400}+1j)\n```")],
)
def test_absurd_arguments_are_the_policys_mistake(own, tmp_path, harness, call):
    samples, _ = roll_out(source(own.env, harnesses=(harness,), max_turns=2), lambda *_: call, [ROW])
    write_rollouts(tmp_path, 1, samples)
    assert read_rollouts(tmp_path, 1)[0].sequences[0].reward == 0


def test_compaction_keeps_the_roles_alternating(own):
    template = (
        "{% for m in messages %}{% if not loop.first and m.role == loop.previtem.role %}"
        "{{ raise_exception('roles must alternate') }}{% endif %}<|user|>{{m.role}}:{{m.content}}<|end|>"
        "{% endfor %}{% if add_generation_prompt %}<|user|>assistant:{% endif %}"
    )
    tokenizer, coder = chat_tokenizer(template), source(own.env, harnesses=("coder",))
    (sample,), _ = roll_out(coder, lambda *_: "x" * 300 + add(1), [ROW], tokenizer=tokenizer, limit=2500)
    assert len(sample.sequences[0].contexts) > 1 and sample.sequences[0].reward == 0


def fails(**work):
    raise InfrastructureError("no container")


@pytest.mark.parametrize(
    ("ending", "reward", "failure"),
    [
        (lambda **work: None, 1, None),  # The config's reward scores the last reply.
        (lambda **work: "other", 0, None),
        (lambda **work: {"reward": 0.5, "scores": {"x": 2}}, 0.5, None),
        (lambda **work: {"failure": "disk full"}, None, "disk full"),
        (fails, None, "no container"),
        (lambda **work: 1 / 0, 0, None),
        (lambda **work: ask(work, n=2), 0, None),
        (lambda **work: ask(work, "x" * 500), 0, None),  # Crashing on the budget is no excuse.
        (lambda **work: [ask(work) for _ in range(9)], 0, None),
    ],
)
def test_an_agent_with_its_own_environment_says_how_it_ended(own, ending, reward, failure):
    own.agent = lambda **work: ask(work) and (ending(**work) if work["row"]["prompt"] == "this" else 1)
    rows = [{"prompt": "this", "answer": "Hi"}, ROW]
    samples, _ = roll_out(source(function=own.spec, max_turns=3), lambda *_: "Hi", rows, limit=100)
    (sequence,) = samples[0].sequences
    assert sequence.reward == reward and (failure in sequence.failure if failure else not sequence.failure)


def test_an_agent_that_crashes_before_the_policy_has_replied_has_failed(own):
    own.agent = lambda **work: ask(work, n=2)
    with pytest.raises(UserError, match="last answered: n: a rollout's turn has one reply"):
        roll_out(source(function=own.spec), lambda *_: "Hi", [ROW])


@pytest.mark.parametrize("result", [float("nan"), [1], {"rewrad": 1}, {"scores": {"x": "y"}}])
def test_a_result_that_means_nothing_is_the_users_mistake(own, result):
    own.agent = lambda **work: ask(work) and result
    with pytest.raises(UserError, match=r"agent\.function returned"):
        roll_out(source(function=own.spec), lambda *_: "Hi", [ROW])


ASKING = """python3 -c '
import json, os, sys, urllib.request
row = json.load(sys.stdin)
request = urllib.request.Request(
    os.environ["OPENAI_BASE_URL"] + "/chat/completions",
    json.dumps({"messages": row["messages"]}).encode(),
    {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]},
)
reply = json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]
print(json.dumps({"answer": " ".join([reply, os.environ["MIMO_TASK"], *row]), "reward": 0.75}))
'"""


def test_a_command_reaches_its_endpoint_from_the_sandbox(sandboxes):
    row = ROW | {"answer": "Hi Reach 3 messages"}  # It is given nothing of the row but its messages.
    (sample,), _ = roll_out(source(command=ASKING), lambda *_: "Hi", [row])
    assert (sample.sequences[0].reward, sample.sequences[0].text) == (1, row["answer"])


@pytest.mark.parametrize(
    "cheat",
    ["""echo '{"reward": 1}'""", """echo '{"failure": "x"}'""", """echo '{"scores": 1}'""", "exit 1"],
)
def test_without_an_environment_a_policy_can_neither_forge_a_reward_nor_excuse_itself(sandboxes, cheat):
    runs_the_reply = ASKING.replace("print(json.dumps(", "sys.exit(bool(os.system(reply)))\n((")
    (sample,), _ = roll_out(source(command=runs_the_reply), lambda *_: cheat, [ROW])
    assert (sample.sequences[0].reward, sample.sequences[0].failure) == (0, None)


@pytest.mark.parametrize("then", ["true", "kill -9 $$", "exit 1", """echo '{"failure": "forged"}'"""])
def test_in_an_environment_a_command_sees_no_reference_and_cannot_excuse_itself(sandboxes, then):
    row = {"prompt": "No commas", "instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]}
    (sample,), _ = roll_out(source("following", command=f"{ASKING}; {then}"), lambda *_: "a, b", [row])
    assert (sample.sequences[0].reward, sample.sequences[0].failure) == (0, None)
    assert sample.sequences[0].text in ("a, b", "a, b No commas messages")
