"""Content parts through the official client, on a tiny model that sees and hears."""

import base64
import dataclasses
import threading
from unittest import mock

import anthropic
import numpy as np
import openai
import pytest
from support import runs
from support.apis import anthropic_client
from support.chats import chat_tokenizer
from support.engines import watch_encoding
from support.media import OMNI, audio_part, image_part, noise, png, wav
from support.models import random_params
from support.seeing import mp4, not_numbers, seeing_tokenizer, video_part
from support.servers import serving

from mimo_jax.checkpoint import huggingface
from mimo_jax.data.media import pictures
from mimo_jax.serving import decoding
from mimo_jax.serving.access import Access
from mimo_jax.serving.bodies import ChatBody
from mimo_jax.serving.errors import ApiError
from mimo_jax.serving.jobs import ServedModel

MODEL = dataclasses.replace(OMNI, vocab_size=120, layers=("global_dense",), moe=None, max_positions=256)


def picture(seed, height=8, width=12):
    """Six tokens, by default."""
    return image_part(png(noise(height, width, seed)))


def url_part(kind, url):
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}


def user(*parts):
    return {
        "role": "user",
        "content": [{"type": "text", "text": x} if isinstance(x, str) else x for x in parts],
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The model writes only letters, which read back as they were sampled."""
    tokenizer, params = seeing_tokenizer(), random_params(MODEL)
    letters = np.isin(np.arange(MODEL.vocab_size), tokenizer.encode("abcdefghijklmnopqrstuvwxyz"))
    params["head"][~letters] = 0
    folder = tmp_path_factory.mktemp("omni")
    huggingface.export(huggingface.ModelCard(MODEL, tokenizer, (1,)), params, folder / "model")
    (folder / "shared").mkdir()
    for path in (folder / "shared" / "a.png", folder / "private.png"):
        path.write_bytes(png(noise(8, 12, 7)))
    return folder


@pytest.fixture(scope="module")
def served(folder):
    with serving(folder / "model", slots=1, max_media=4, media_folder=folder / "shared") as (server, client):
        yield server._driver._engine, client


def ask(client, *messages, **options):
    options = {"max_tokens": 3, "temperature": 0, "logprobs": True, "reasoning_effort": "none"} | options
    return client.chat.completions.create(model="tiny", messages=messages, **options)


def logprobs(answer):
    return [token.logprob for token in answer.choices[0].logprobs.content]


def test_a_later_turn_encodes_only_its_new_media_and_another_picture_is_no_hit(served, monkeypatch):
    engine, client = served
    encoded = watch_encoding(monkeypatch)
    first = ask(client, user(picture(1), "?"))
    reply = first.choices[0].message
    text_only = ask(client, user("?")).usage.prompt_tokens
    assert (first.usage.prompt_tokens, first.usage.prompt_tokens_details.image_tokens) == (text_only + 8, 6)

    other = ask(client, user(picture(2), "?"), reply, user(picture(3)))
    assert other.usage.prompt_tokens_details.cached_tokens == 0 and len(encoded) == 3
    with mock.patch.object(engine._embeddings._known, "get", return_value=None):  # Only the KV can help.
        same = ask(client, user(picture(1), "?"), reply, user(picture(3)))
    assert same.usage.prompt_tokens == other.usage.prompt_tokens and len(encoded) == 4
    assert same.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1
    afresh = ask(client, user(picture(1), "?"), reply, user(picture(3)))
    assert afresh.usage.prompt_tokens_details.cached_tokens == 0
    np.testing.assert_allclose(logprobs(same), logprobs(afresh), atol=1e-4)
    assert not np.allclose(logprobs(same), logprobs(other), atol=1e-3)


def test_every_part_in_every_role_is_decoded_before_the_engine_sees_it(served):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    data = {"video": mp4(), "audio": wav(0.5, 1)}
    video, sound = (url_part(k, f"data:{k}/x;base64,{base64.b64encode(x).decode()}") for k, x in data.items())
    threads, resized = set(), pictures.resized

    def watched(*arguments):
        threads.add(threading.current_thread().name)
        return resized(*arguments)

    with mock.patch.object(pictures, "resized", watched):
        answer = ask(
            served[1],
            {"role": "system", "content": [picture(4)]},
            user(audio_part(wav(0.5)), sound),
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c", "content": [video]},
        )
    details = answer.usage.prompt_tokens_details
    assert (details.image_tokens, details.audio_tokens) == (6, 2 * 4) and details.video_tokens % 16 == 0
    assert details.video_tokens and threads and not threads & {"engine", "http"}


def test_a_picture_reads_alike_through_every_api(served):
    client, url = served[1], picture(3)["image_url"]["url"]
    expected = ask(client, user("a", picture(3)), max_tokens=8).choices[0].message.content
    content = [{"type": "input_text", "text": "a"}, {"type": "input_image", "image_url": url}]
    options = {"model": "tiny", "extra_body": {"temperature": 0}}
    response = client.responses.create(
        input=[user(*content)], max_output_tokens=8, reasoning={"effort": "none"}, **options
    )
    assert (
        response.output_text
        == expected
        != ask(client, user("a", picture(4)), max_tokens=8).choices[0].message.content
    )
    with anthropic_client(client.base_url) as claude:

        def described(**source):
            messages = [user("a", {"type": "image", "source": source})]
            return claude.messages.create(
                messages=messages, max_tokens=8, thinking={"type": "disabled"}, **options
            )

        assert described(type="base64", data=url.partition(",")[2]).content[0].text == expected
        with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\]\.content\[1\]"):
            described(type="url", url="../private.png")


def test_only_the_allowed_folder_is_read(served, folder):
    client = served[1]
    inline = logprobs(ask(client, user(picture(7))))
    for name in ("a.png", (folder / "shared" / "a.png").as_uri()):
        assert logprobs(ask(client, user(url_part("image", name)))) == inline
    with pytest.raises(openai.BadRequestError, match="no file of this server's media folder"):
        ask(client, user(url_part("image", (folder / "private.png").as_uri())))


@pytest.mark.parametrize(
    ("message", "param", "code"),
    [
        (user("?", image_part(png(noise(8, 12))[:-40])), "messages[0].content[1]", "invalid_media"),
        (user(audio_part(not_numbers())), "messages[0].content[0]", "invalid_media"),
        (user(image_part(b"")), "messages[0].content[0]", "invalid_media"),
        (user(image_part(wav(0.1))), "messages[0].content[0]", "invalid_media"),
        (user(video_part(mp4(spoilt=True))), "messages[0].content[0]", "invalid_media"),
        (user(url_part("image", "data:image/png,abc")), "messages[0].content[0]", "invalid_media"),
        (user(*[picture(0)] * 5), "messages", "too_many_media"),
        (user(url_part("image", 7)), "messages[0].content", "invalid_value"),
        (
            user({"type": "image_url", "image_url": {"url": "", "detail": "low"}}),
            "messages[0].content",
            "invalid_value",
        ),
        ({"role": "assistant", "content": [picture(0)]}, "messages[0]", "invalid_value"),
    ],
)
def test_bad_media_are_refused_and_the_engine_goes_on(served, message, param, code):
    with pytest.raises(openai.BadRequestError) as refusal:
        ask(served[1], message)
    assert (refusal.value.param, refusal.value.code) == (param, code)
    assert ask(served[1], user("?")).usage.completion_tokens == 3


@pytest.mark.parametrize(
    "parts", [[picture(0, 64, 64), picture(1), image_part(b"")], [picture(0), "x" * 240]]
)
def test_what_is_too_long_is_refused_before_its_pixels_are_prepared(served, parts):
    with mock.patch.object(decoding, "values_of") as values, pytest.raises(openai.BadRequestError) as refusal:
        ask(served[1], user(*parts))
    assert refusal.value.code == "context_length_exceeded" and not values.called


def test_a_text_only_model_says_so():
    card = huggingface.ModelCard(dataclasses.replace(MODEL, vision=None, audio=None), chat_tokenizer(), (1,))
    with pytest.raises(ApiError, match="it is image, and this model reads only text") as refusal:
        ServedModel("m", card, 256, 1, 4, Access()).chat(ChatBody(messages=[user(picture(0))]))
    assert (refusal.value.status, refusal.value.code) == (400, "unsupported_media")


def test_sample_takes_files_beside_its_prompt(folder, tmp_path):
    files = {"image": png(noise(8, 12, 7)), "video": mp4(), "audio": wav(0.5)}
    for kind, content in files.items():
        (tmp_path / kind).write_bytes(content)  # Their names say nothing of their formats.
    flags = [f"--model={folder / 'model'}", "--prompt=?", *(f"--{kind}={tmp_path / kind}" for kind in files)]
    with mock.patch("mimo_jax.inference.opened.Opened._load") as load:
        engine = load.return_value.engine
        engine.generate.return_value = []
        assert runs.run("sample", *flags, f"--image={folder / 'private.png'}").status == 0
    ((request,),) = engine.generate.call_args.args
    kinds = [inset.item.media.kind for inset in request.media]
    assert kinds[:3] == ["image", "image", "video"] and kinds[-1] == "audio"
    assert seeing_tokenizer().spell(request.prompt).endswith("<|mimo_audio_end|>?<|end|><|assistant|>")
    assert "absent.png: no such file" in runs.run("sample", *flags, f"--image={tmp_path}/absent.png").error
    assert "--image goes with --prompt" in runs.run("sample", flags[0], "--input=x", flags[2]).error
