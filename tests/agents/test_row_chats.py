"""What a row tells the chat template reaches it in an agent's session too."""

import asyncio

import numpy as np
from support.agents import STOP, ScriptedEngine
from support.chats import chat_tokenizer, tool

from mimo_jax.agents.chat import assistant_message
from mimo_jax.agents.session import Session, Terms
from mimo_jax.data.chat_format import ChatFormat
from mimo_jax.data.prompts import render_task
from mimo_jax.rl.types import Task
from mimo_jax.sampling.requests import Sampling

QUESTION = {"role": "user", "content": "Go"}
CALL = "<tool_call><function=look></function></tool_call>"


class Scripted:
    """A session whose policy always says `reply`, and the prompts that it has seen."""

    def __init__(self, task, reply):
        self.tokenizer, self.prompts = chat_tokenizer(), []
        self._engine = ScriptedEngine(self.tokenizer, lambda text, _: self.prompts.append(text) or reply, 999)
        terms = Terms(
            self, ChatFormat(self.tokenizer), self.tokenizer, (STOP,), Sampling(99), 999, 9, False, task
        )
        self.session = Session(terms, (0,), 0)

    async def generate(self, request, member):
        self._engine.submit(request)
        return self._engine.tick(1)

    def chat(self, messages, tools=()):
        return asyncio.run(self.session.chat(messages, tools))


def test_a_rows_tools_and_variables_join_the_agents():
    task = Task((QUESTION,), None, {}, "row", (tool("look"),), {"enable_thinking": False})
    talk = Scripted(task, CALL)
    assert talk.chat([QUESTION]) == assistant_message(CALL)
    assert talk.prompts == [render_task(task, talk.tokenizer)] and talk.prompts[0].endswith("</think>")
    assert talk.chat([QUESTION], [tool("look"), tool("own")])["tool_calls"]
    assert talk.prompts[1].count('"look"') == talk.prompts[1].count('"own"') == 1


def test_a_turn_that_the_row_began_is_continued_and_stays_one_turn():
    talk = Scripted(Task((QUESTION, assistant_message("It is")), None, {}, "row"), " so.")
    messages = [{"role": "system", "content": "Be"}, QUESTION, assistant_message("It is")]
    talk.chat([*messages, talk.chat(messages), QUESTION])
    assert talk.prompts[0].endswith("<|assistant|><think></think>It is")
    assert talk.prompts[1] == talk.prompts[0] + " so.<|end|><|user|>user:Go<|end|><|assistant|>"
    (context,) = talk.session.dialogues.contexts
    assert np.array_equal(context.generated[0].tokens, [*talk.tokenizer.encode(" so."), STOP])
