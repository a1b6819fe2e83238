"""Chat templates in the forms of MiMo-V2.6 and V2.5. They are written from descriptions of Xiaomi's."""

import pytest
from support.chats import chat_tokenizer, tool

from mimo_jax.data.chat_format import ChatFormat, Conversation
from mimo_jax.data.replies import Reply
from mimo_jax.data.tool_calls import ToolCall

V2_6 = """\
{%- if tools %}
  {{- '<|im_start|>system\\nYou are provided with the following tools:\\n\\n<tools>\\n' }}
  {%- for tool in tools %}{{ tool | tojson ~ '\\n' }}{% endfor %}</tools><|im_end|>
{%- endif %}
{%- for m in messages %}
  {%- if m.role == 'assistant' %}
    {%- generation %}{{ '<|im_start|>assistant\\n' }}<think>{{ m.reasoning_content }}</think>{{ m.content }}
    {%- for call in m.tool_calls %}<tool_call>{{ gap }}<function={{ call.function.name }}>{{ gap }}
      {%- for key, value in call.function.arguments.items() -%}
        <parameter={{ key }}>{{ value if value is string else value | tojson }}</parameter>{{ gap }}
      {%- endfor %}</function>{{ gap }}</tool_call>
    {%- endfor %}<|im_end|>{% endgeneration %}
  {%- else %}<|im_start|>{{ m.role ~ '\\n' ~ m.content }}<|im_end|>
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\\n' }}{{ '<think></think>' if enable_thinking is false }}
{%- endif %}"""
V2_5 = "{%- set gap = '\\n' %}" + V2_6  # Its calls have a line for each tag.

TOOLS = [tool("edit", text="string", line="integer")]
CALL = ToolCall("edit", {"text": "\n  02134\n", "line": 7})
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Mend it."},
    {"role": "assistant", "content": "So.", "reasoning": "Hm.", "tool_calls": [{"function": vars(CALL)}]},
    {"role": "tool", "content": "done"},
]


def test_a_chat_with_tools_is_written_as_v2_6_writes_it():
    form = ChatFormat(chat_tokenizer(V2_6))
    assert form.has_tools and form.traits.switches_thinking and form.markup.reasons
    assert form.prompt(Conversation(CHAT, TOOLS, variables={"enable_thinking": False})).pieces == [
        "<|im_start|>system\nYou are provided with the following tools:\n\n<tools>\n"
        '{"type": "function", "function": {"name": "edit", "parameters": {"properties": '
        '{"text": {"type": "string"}, "line": {"type": "integer"}}}}}\n</tools><|im_end|>'
        "<|im_start|>system\nBe brief.<|im_end|><|im_start|>user\nMend it.<|im_end|>"
        "<|im_start|>assistant\n<think>Hm.</think>So.<tool_call><function=edit>"
        "<parameter=text>\n  02134\n</parameter><parameter=line>7</parameter></function></tool_call>"
        "<|im_end|><|im_start|>tool\ndone<|im_end|><|im_start|>assistant\n<think></think>"
    ]


@pytest.mark.parametrize("template", [V2_6, V2_5], ids=["v2.6", "v2.5"])
def test_either_templates_calls_read_back_with_their_values_untouched(template):
    form = ChatFormat(chat_tokenizer(template))
    prompt = form.prompt(Conversation(CHAT[:2], TOOLS))
    (whole,) = form.answered(Conversation(CHAT[:2], TOOLS), CHAT[2])
    written = whole.removeprefix(prompt.pieces[0]).removesuffix("<|im_end|>")
    assert ("<tool_call>\n<function=edit>\n<parameter" in written) == (template == V2_5)
    assert prompt.parser().feed(written, final=True) == Reply("Hm.", "So.", [CALL])


@pytest.mark.parametrize("template", [V2_6, V2_5], ids=["v2.6", "v2.5"])
@pytest.mark.parametrize("gap", ["", "\n"])
def test_both_forms_of_call_are_read_under_either_template(template, gap):
    parser = ChatFormat(chat_tokenizer(template)).prompt(Conversation(CHAT[:2], TOOLS)).parser()
    tags = ["<tool_call>", "<function=edit>", "<parameter=text> x</parameter>", "</function>", "</tool_call>"]
    assert parser.feed(gap.join(tags), final=True).calls == [ToolCall("edit", {"text": " x"})]
