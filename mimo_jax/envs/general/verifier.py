"""Runs a task folder's own verifier, in a fresh sandbox whose only way out leads to the run's judge."""

import contextlib
import contextvars
import json
from collections.abc import Mapping, Sequence
from typing import Any

from mimo_jax.agents.client import ChatClient, Unanswered
from mimo_jax.envs.base import Verdict
from mimo_jax.envs.fields import as_number
from mimo_jax.envs.general import server
from mimo_jax.envs.general.sidecar import spec_of
from mimo_jax.envs.general.task_folder import STATE, TaskFolder, contents
from mimo_jax.errors import InfrastructureError, UserError
from mimo_jax.judges.base import Candidate, Judge
from mimo_jax.judges.model import ModelJudge
from mimo_jax.rl.types import Message
from mimo_jax.sandbox.base import Process, Sandbox, Sandboxes, last_words

ANSWER_FILE = "answer.md"
_PORT = 7118
_URL = f"http://127.0.0.1:{_PORT}/v1"
# The endpoint's real name and key stay on the host.
_VARIABLES = {"VERIFY_DETERMINISTIC": "1", "VERIFY_AGENT_JUDGE": "1", "GA_JUDGE_API": "chat"}
_VARIABLES |= {"GA_JUDGE_URL": _URL, "GA_JUDGE_KEY": "none", "GA_JUDGE_MODEL": "judge"}
_VARIABLES |= {"JUDGE_BASE_URL": _URL, "JUDGE_API_KEY": "none", "JUDGE_MODEL": "judge"}
_FULL = 1 - 1e-6
_HARMLESS = ({"role": "user", "content": "Reply with OK."},)


class NoScore(Exception):
    """The verifier gave no score. The agent's files may be the cause, so the rollout is not excused."""


def judges_client(judge: Judge) -> ChatClient:
    if not isinstance(judge, ModelJudge):
        raise UserError(
            "its verifier needs a model as its judge; set judge.name to endpoint (with judge.url and"
            " judge.model) or local"
        )
    return judge.client


def check_judge(judge: Judge) -> None:
    try:
        judges_client(judge).reply(_HARMLESS)
    except InfrastructureError as error:
        raise UserError(f"its verifier needs the judge, but {error}; start it, or mend judge.url") from None


def verify(
    sandboxes: Sandboxes,
    judge: Judge,
    task: TaskFolder,
    state: Mapping[str, bytes],
    work: Candidate,
    partial_credit: bool,
) -> Verdict:
    """Grades the servers' last state and the agent's work. All other files come from the task's folder."""
    files = dict(work.files)
    if work.text and not files.get(ANSWER_FILE):
        files[ANSWER_FILE] = work.text.encode(errors="replace")
    uploads = {**task.agent_files, **task.sidecar_files, **task.verifier_files}
    replaced = (f"{STATE}/", f"{task.workspace}/")
    own = contents({place: path for place, path in uploads.items() if not place.startswith(replaced)})
    every = {f"{task.workspace}/{path}": content for path, content in files.items()} | dict(state) | own
    every.pop(task.reward_file, None)
    relay = _Relay(judge)
    with server.on_socket(relay) as socket:
        # The servers' ports lead there too, so that a verifier which misses them is noticed.
        ports = dict.fromkeys((_PORT, *(port for port in task.ports if port >= 1024)), socket)
        also = task.reward_file, task.detail_file, f"{task.workspace}/{ANSWER_FILE}"
        with sandboxes(spec_of(task, every, also=also, ports=ports)) as sandbox:
            variables = {**task.verifier.variables, **_VARIABLES}
            command = f'mkdir -p "$0" "$1" && {task.verifier.command}'
            folders = task.reward_file.rpartition("/")[0], task.workspace
            relay.process = sandbox.start(["sh", "-c", command, *folders], task.verifier.seconds, variables)
            outcome = relay.process.finish()
            result, detail = _object_in(sandbox, task.reward_file), _object_in(sandbox, task.detail_file)
    if relay.error:
        raise relay.error
    if (
        outcome.limit
        or result.get("reward_error")
        or not 0 <= (score := as_number(result.get("reward"))) <= 1
    ):
        cause = f"it went over the limit on {outcome.limit}" if outcome.limit else f"it wrote {result!r:.100}"
        raise NoScore(f"the verifier gave no reward from 0 to 1: {cause}; {last_words(outcome.stderr)}")
    passed = score >= _FULL
    reward = 1.0 if passed else score if partial_credit and not task.is_binary else 0.0
    return Verdict(reward, {"rubric": score}, () if passed else _reasons(detail, score), work, passed)


class _Relay:
    """Answers the verifier's chat completions with the run's judge, and ends it at the first failure."""

    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self._caller = contextvars.copy_context()  # It tells the judge's client when grading is given up.
        self.process: Process | None = None
        self.error: Exception | None = None

    def __call__(self, path: str, request: Any) -> tuple[int, object]:
        try:
            if path != "/v1/chat/completions":
                raise UserError(
                    f"a task's verifier calls {path!r:.60}, but it gets only the files of the servers' state,"
                    " and the judge's chat completions; drop its row"
                )
            choice = self._caller.run(_ruling, judges_client(self._judge), request["messages"])
            return 200, {"object": "chat.completion", "model": "judge", "choices": [choice]}
        except Exception as error:
            self.error = self.error or error
            if self.process:  # It would try again, for minutes.
                self.process.kill()
            return 503, None


def _ruling(client: ChatClient, messages: Sequence[Message]) -> dict[str, Any]:
    """The agent's work is to blame only if it fails twice, while a harmless request gets a reply."""
    with contextlib.suppress(Unanswered):
        return client.choice(messages)
    client.reply(_HARMLESS)
    try:
        return client.choice(messages)
    except Unanswered as error:
        raise NoScore(f"the judge gave no ruling: {error}") from None


def _object_in(sandbox: Sandbox, path: str) -> dict[str, Any]:
    try:
        return values if isinstance(values := json.loads(sandbox.read(path)), dict) else {}
    except (OSError, ValueError, RecursionError):
        return {}


def _reasons(detail: Mapping[str, Any], score: float) -> tuple[str, ...]:
    results = listed if isinstance(listed := detail.get("results"), list) else []
    failed = (item for item in results if isinstance(item, dict) and not item.get("passed"))
    reasons = tuple(f"not so: {item.get('id')}: {item.get('message', '')!s:.300}" for item in failed)
    return reasons or (f"the verifier's score is {score:g}",)
