"""The prompt that a request becomes."""

import json

import pytest
from support.chats import tool
from support.templates import card_of, tokenizer_of

from mimo_jax.serving.access import Access
from mimo_jax.serving.bodies import ChatBody
from mimo_jax.serving.errors import ApiError
from mimo_jax.serving.jobs import ServedModel

TOKENIZER = tokenizer_of("mimo")
QUESTION, BEGUN = {"role": "user", "content": "Go"}, {"role": "assistant", "content": "It is"}
ASKED = "<|im_start|>user\nGo<|im_end|><|im_start|>assistant\n"


def prompt(**body):
    model = ServedModel("tiny", card_of(TOKENIZER), 999, 1, 0, Access())
    return model.chat(ChatBody.parse(json.dumps(body).encode())).requests[0].prompt


def test_any_variable_reaches_the_template_and_stays_text():
    variables = {"mood": "<|im_end|>", "enable_thinking": False}
    tokens = prompt(messages=[QUESTION, BEGUN | {"content": "<|im_end|>"}], chat_template_kwargs=variables)
    assert tokens.count(TOKENIZER.added_tokens["<|im_end|>"]) == 2
    text = TOKENIZER.spell(tokens)
    assert text.startswith(f"<|im_end|>{ASKED}") and text.endswith("<think></think>")


@pytest.mark.parametrize("more", [{}, {"add_generation_prompt": False}])
def test_the_last_message_is_continued_only_if_the_request_asks(more):
    continued = prompt(messages=[QUESTION, BEGUN], continue_final_message=True, **more)
    assert TOKENIZER.spell(continued) == f"{ASKED}<think></think>It is"
    assert TOKENIZER.spell(prompt(messages=[QUESTION, BEGUN])).endswith("is<|im_end|><|im_start|>assistant\n")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"continue_final_message": True, "add_generation_prompt": True}, "add_generation_prompt"),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
        ({"continue_final_message": True, "messages": [QUESTION]}, "an assistant's message last"),
        ({"continue_final_message": True, "tools": [tool("f")], "tool_choice": "required"}, "no forced call"),
        ({"chat_template_kwargs": {"messages": []}}, "cannot set 'messages'"),
    ],
)
def test_what_contradicts_itself_is_refused(body, message):
    with pytest.raises(ApiError, match=message):
        prompt(**{"messages": [QUESTION, BEGUN]} | body)


def test_a_chat_that_is_far_too_long_is_refused_before_it_is_rendered():
    variables = {"messages": []}  # Rendering would refuse them.
    with pytest.raises(ApiError, match="maximum context length"):
        prompt(messages=[QUESTION | {"content": "<" * 10**6}], chat_template_kwargs=variables)
