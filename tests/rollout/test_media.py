"""Media in rollouts: from tools and agents to packed batches, stored files, replay and the viewer."""

import asyncio
import base64
import dataclasses
import json
import pickle
import random
import types

import numpy as np
import openai
import pytest
from etils import epath
from support.agents import STOP, roll_out, source
from support.endpoints import scripted_endpoint
from support.media import ENCODERS, OMNI, VISION, audio_part, image_part, noise, picture, png, wav
from support.runs import leave_plots_blank, write_jsonl
from support.seeing import gallery, look, mp4, seeing_tokenizer, video_part

import mimo_jax
from mimo_jax import plugins
from mimo_jax.agents.call_formats import CALL_FORMATS
from mimo_jax.agents.chat import ContextFull, assistant_message, in_words
from mimo_jax.agents.client import ChatClient, EndpointConfig
from mimo_jax.agents.harness import load_harness
from mimo_jax.agents.results import clipped, result_of
from mimo_jax.agents.tools import tool
from mimo_jax.data.chat_format import ChatFormat
from mimo_jax.data.media.files import open_media
from mimo_jax.data.media.items import items_of, values_of
from mimo_jax.data.media.parts import marked
from mimo_jax.data.packing import BatchShape, pack
from mimo_jax.data.rows import Row
from mimo_jax.data.tool_calls import ToolCall
from mimo_jax.errors import UserError
from mimo_jax.losses.policy import policy_examples
from mimo_jax.report import groups
from mimo_jax.report.rollouts import read_rollouts, write_rollouts
from mimo_jax.rl.media import MARK, Inset, Media, media_in
from mimo_jax.rl.types import Context, Segment
from mimo_jax.rollout.demonstrations import demonstrate
from mimo_jax.rollout.grading.evidence import evidence_of
from mimo_jax.rollout.pools import transport
from mimo_jax.sampling.requests import Request, Sampling
from mimo_jax.stages import replay

TOKENIZER = seeing_tokenizer()
TARGET, SHOT = (png(noise(8, 12, seed)) for seed in (1, 2))
PROMPT = [
    {"role": "system", "content": [audio_part(wav(0.2))]},
    {"role": "user", "content": [image_part(TARGET), "Go"]},
]
ROW = {"prompt": PROMPT, "exhibits": [["Here:", {"type": "image", "image": SHOT}]]}


def play(folder, row=ROW, harness="silent+xml", looks=(0,), n=1, **options):
    calls = load_harness(harness).calls

    def script(text, member):
        if (turn := text.count("<|assistant|>") - 1) >= len(looks):
            return "Seen" + "!" * member
        return calls.write(ToolCall("look", {"n": looks[turn]}))["content"] or look(looks[turn])

    (sample,), _ = roll_out(
        source(gallery(folder), harnesses=(harness,)), script, [row], n, TOKENIZER, **options
    )
    return sample


def contents(context):
    return [inset.item.media.content for inset in context.media]


@pytest.mark.parametrize("calls", CALL_FORMATS)
def test_a_tools_picture_reaches_the_packed_batch_in_every_format(tmp_path, calls):
    sample = play(tmp_path, harness=f"brief+{calls}", n=2)
    for sequence in sample.sequences:
        (context,) = sequence.contexts
        assert contents(context) == [wav(0.2), TARGET, SHOT] and len(context.segments[2].media) == 1
        assert "Here:[image]" in evidence_of(sample.task, sequence).text
    assert sample.prompt.count("<|image_pad|>") == 1

    shape = BatchShape(1, 2048, 2048, 128, False, encoders=ENCODERS)
    (batch,) = pack(policy_examples(sample, 0, np.ones((1, 2)), 0), shape)
    seen, pad = batch.media[0], TOKENIZER.encode("<|image_pad|>")[0]
    np.testing.assert_array_equal(seen.sources >= 0, batch.tokens == pad)
    patches = seen.inputs.values.reshape(-1, 4, VISION.patch_values)[seen.sources[seen.sources >= 0]]
    expected = [values_of(inset.item, ENCODERS) for inset in context.media[1:]] * 2
    np.testing.assert_array_equal(patches.reshape(-1, VISION.patch_values), np.concatenate(expected))


def test_what_cannot_be_shown_is_told_to_the_policy(tmp_path):
    (tmp_path / "a.png").write_bytes(SHOT)
    names = [str(tmp_path / "a.png"), tmp_path / "a.png", {"url": (tmp_path / "a.png").as_uri()}]
    bad = [
        *({"type": "image", "image": x} for x in (*names, SHOT[:-40], b"", None, 7)),
        video_part(mp4(spoilt=True)),
    ]
    row = {"prompt": "Go", "exhibits": [*bad, {"type": "video", "video": mp4()}]}
    (sequence,) = play(tmp_path, row, looks=range(len(bad) + 1)).sequences
    (context,) = sequence.contexts
    *errors, last = (in_words(message) for message in context.messages[3::2])
    assert len(errors) == len(bad) and all(text.startswith("<result>[Error: look, part 1") for text in errors)
    assert last == "<result>[video]</result>" and set(contents(context)) == {mp4()}
    assert (sequence.failure, sequence.text) == (None, "Seen")


def test_the_tasks_own_damage_is_the_users_mistake(tmp_path):
    assert open_media(mp4(spoilt=True), "video", "").seconds == 4
    with pytest.raises(UserError, match="row 1"):
        play(tmp_path, ROW | {"prompt": [{"role": "user", "content": [video_part(mp4(spoilt=True))]}]})


@pytest.mark.parametrize(
    "value", [7, [], ["a"], [{"type": "image", "name": "a"}], {"type": []}, [image_part(SHOT), 7]]
)
def test_other_values_stay_text(value):
    assert result_of(value, "t") == str(value)


def test_a_result_is_limited_and_keeps_its_media_in_order():
    assert result_of([image_part(SHOT)] * 18, "t")[16:] == ["[2 more media left out]"]
    rng, media = random.Random(0), [picture(seed=seed) for seed in range(3)]
    for _ in range(200):
        pieces = [*rng.choices([*media, "a" * 30, "b", f"{MARK}\ud801"], k=rng.randint(0, 9)), media[0]]
        kept = clipped(pieces, limit := rng.randint(1, 60))
        assert [x for x in kept if isinstance(x, Media)] == [x for x in pieces if isinstance(x, Media)]
        before, after = ("".join(x for x in each if isinstance(x, str)) for each in (pieces, kept))
        assert (
            len(after.encode().decode()) == len(before) if len(before) <= limit else len(after) < limit + 30
        )


@pytest.mark.parametrize("history", ["trim", "compact", "recent"])
def test_histories_and_subagents_keep_a_mark_for_each_picture(history):
    shown, replies = [], [ToolCall("delegate", {"task": "Look"}), *[ToolCall("shot", {})] * 5, None, None]

    def shot():
        return image_part(SHOT)

    async def chat(messages, tools):
        assert all(m["content"].count(MARK) == len(media_in(m)) for m in messages)
        if (count := sum(len(media_in(message)) for message in messages)) > 2:
            raise ContextFull
        shown.append(count)
        call = None if "sum up" in messages[-1]["content"] else replies.pop(0)
        return assistant_message("Done", [call] if call else [])

    asyncio.run(
        load_harness(f"{history}+subagents").run(chat, [{"role": "user", "content": "Go"}], [tool(shot)])
    )
    assert not replies and shown[:4] == [0, 0, 1, 2] and shown[-1] == 0


def test_a_demonstration_holds_what_its_tool_showed(tmp_path):
    agents = source(gallery(tmp_path)).agents
    task = agents.environment.task(Row(ROW, "row 1"))
    (context,) = demonstrate(agents, [(0, task)], ChatFormat(TOKENIZER), TOKENIZER, [STOP])
    assert contents(context) == [wav(0.2), TARGET, SHOT] and not any(s.media for s in context.generated)


def test_an_endpoint_gets_content_parts():
    with scripted_endpoint(lambda body: "Seen") as endpoint:
        client = ChatClient(EndpointConfig(endpoint.url, "m"))
        client.reply([{"role": "user", **marked([picture(seed=2), "?"])}])
        client.close()
    parts = [image_part(SHOT), {"type": "text", "text": "?"}]
    assert endpoint.requests[0]["messages"] == [{"role": "user", "content": parts}]


def test_an_own_agent_sends_media_but_names_none(tmp_path):
    (tmp_path / "a.png").write_bytes(SHOT)
    (tmp_path / "own.py").write_text("def run(**work):\n    return agent(**work)")
    codes = []

    def agent(messages, base_url, api_key, **_):
        with (
            openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=0) as client,
            scripted_endpoint(str) as other,
        ):

            def ask(*parts):
                more = [{"role": "user", "content": parts}] if parts else []
                return client.chat.completions.create(model="m", messages=[*messages, *more])

            messages.append(ask().choices[0].message)
            named = [{"type": "image_url", "image_url": {"url": x}} for x in (f"{tmp_path}/a.png", other.url)]
            for part in (
                *named,
                image_part(SHOT[:-40]),
                video_part(mp4(spoilt=True)),
                image_part(png(noise(64, 64))),
            ):
                try:
                    ask(part)
                except openai.BadRequestError as error:
                    codes.append((error.code, "this server" in error.message))
            return {"reward": ask(image_part(SHOT)).usage.prompt_tokens_details.image_tokens}

    plugins.load_module(tmp_path / "own.py").agent = agent
    own = source(gallery(tmp_path), function=f"{tmp_path}/own.py:run")
    (sample,), engine = roll_out(own, lambda *_: "Seen", [ROW], tokenizer=TOKENIZER, limit=200)
    assert sample.sequences[0].failure is None
    (context,) = sample.sequences[0].contexts
    assert contents(context) == [wav(0.2), TARGET, SHOT]
    assert [len(request.media) for request in engine.requests] == [2, 1]
    refused = [("invalid_media", named) for named in (True, True, False, False)]
    assert codes == [*refused, ("context_length_exceeded", False)]


def test_stored_rollouts_know_their_media_but_hold_no_files(tmp_path):
    sample = play(tmp_path)
    write_rollouts(tmp_path, 1, [sample])
    text = (tmp_path / "rollouts/000001.jsonl").read_text()
    assert not any(base64.b64encode(x).decode()[60:90] in text for x in (TARGET, SHOT, wav(0.2)))
    stored = json.loads(text)["contexts"][0]["segments"][2]["media"][0]
    assert [stored[name] for name in ("kind", "height", "width", "tokens")] == ["image", 8, 12, 6]
    assert stored["origin"].startswith("look, part 2")
    (read,) = read_rollouts(tmp_path, 1)
    (before,), (after,) = sample.sequences[0].contexts, read.sequences[0].contexts
    assert (after.media, after.messages, read.task.prompt) == (
        before.media,
        before.messages,
        sample.task.prompt,
    )
    assert contents(after) == [None] * 3
    assert read.task.columns["prompt"][1]["content"][0]["image_url"]["url"].endswith(" bytes>")
    write_rollouts(tmp_path, 2, [read])
    assert (tmp_path / "rollouts/000002.jsonl").read_text() == text.replace('"step":1', '"step":2')

    TOKENIZER.save(tmp_path / "model")
    (group,) = groups.examples(epath.Path(tmp_path), only_last=True)[0].groups
    given = group.members[0].exchanges[1].given
    assert f"<|vision_start|>[image {stored['digest'][:8]}, 12×8: 6 tokens]<|vision_end|>" in given
    assert "0.2 s: 2 tokens]" in group.prompt and "_pad|>" not in group.prompt + given


def test_a_stored_group_is_replayed_only_with_its_files(tmp_path):
    played = [play(tmp_path, looks=()), play(tmp_path)]
    write_rollouts(tmp_path, 1, played)
    rollout = types.SimpleNamespace(
        group_size=1, max_prompt_tokens=9999, max_new_tokens=9, sampling=Sampling(top_k=1)
    )

    def usable(task, model=OMNI):
        of = types.SimpleNamespace
        sources, card = {"main": of(config=of(staleness=1))}, of(config=model)
        setup = of(
            config=of(rollout=rollout), model=of(card=card), sources=sources, train={"main": [of(task=task)]}
        )
        return replay.usable(read_rollouts(tmp_path, 1), setup, {"main": of(open={0: 0})})

    (kept,) = usable(played[0].task)  # Only its tool had the other's picture.
    assert contents(kept.sequences[0].contexts[0]) == [wav(0.2), TARGET]
    swapped = ROW | {"prompt": [PROMPT[0], {"role": "user", "content": [image_part(SHOT), "Go"]}]}
    assert not usable(play(tmp_path, swapped, looks=()).task)
    assert not usable(played[0].task, dataclasses.replace(OMNI, vision=dataclasses.replace(VISION, patch=4)))


def test_a_file_travels_once_unless_the_driver_has_had_to_drop_it():
    files = [picture(32, 32, seed) for seed in range(3)]
    insets = [(Inset(0, items_of(media, ENCODERS)[0]),) for media in files]
    fetched, tokens = [], np.zeros(65, np.int32)

    async def send(depot, turn, cancelled=False):
        history = Context(tuple(Segment(tokens, media=own) for own in insets[:turn])) if turn else None
        request = Request(tokens, Sampling(), history=history, media=insets[turn])
        parcel, own = transport.packed([transport.without_records(request)]), transport.files_in([request])
        assert not any(media.content in pickle.dumps(parcel) for media in files)

        async def fetch(digests):
            await asyncio.sleep(0)
            fetched.extend(files.index(own[digest]) for digest in digests)
            return {} if cancelled else {digest: own[digest] for digest in digests}

        if (arrived := await depot.open(parcel, fetch)) is None:
            return None
        assert arrived[0].insets == request.insets
        return [inset.item.media.content for inset in arrived[0].insets]

    async def main():
        for limit, expected in ((1 << 20, [0, 0, 1, 2]), (5000, [0, 0, 1, 0, 1, 2])):
            fetched.clear()
            depot = transport.Depot(limit)
            assert await asyncio.gather(send(depot, 0, True), send(depot, 0), send(depot, 0)) == [
                None,
                *[[files[0].content]] * 2,
            ]
            assert await send(depot, 1) == [media.content for media in files[:2]]
            depot.keep([picture(32, 32, 9)])
            assert await send(depot, 2) == [media.content for media in files]
            assert fetched == expected

    asyncio.run(main())


LOOKING = """
import mimo_jax
from mimo_jax.agents.call_formats import CALL_FORMATS

class Always(type(CALL_FORMATS["xml"])):
    '''Random weights write no call, so each reply is taken for one.'''

    def offer(self, tools):
        return "", []

    def parse(self, reply, schemas):
        return [mimo_jax.ToolCall("look", {"n": len(reply["content"].encode()) % 2})], False

harness = mimo_jax.Harness(calls=Always())
"""


@pytest.mark.slow
def test_grpo_learns_from_what_a_tool_showed_and_agrees_with_the_sampler(tmp_path, monkeypatch):
    leave_plots_blank(monkeypatch)
    (tmp_path / "looking.py").write_text(LOOKING)
    write_jsonl(
        tmp_path / "rows.jsonl", [{"question": "?", "exhibits": [image_part(TARGET), image_part(SHOT)]}]
    )
    vision = dataclasses.replace(VISION, layers=("global",))
    model = dataclasses.replace(OMNI, layers=("global_dense",), moe=None, vision=vision, audio=None)
    config = mimo_jax.default_config()
    config.model.update(
        architecture=dataclasses.asdict(model), alphabet="0123456789:?<>/results", dtype="float32"
    )
    config.data.train, config.env.name, config.steps = f"{tmp_path}/rows.jsonl", gallery(tmp_path), 1
    config.agent.update(harnesses=(f"{tmp_path}/looking.py:harness",), max_turns=2)
    config.rollout.update(prompts=1, group_size=8, max_prompt_tokens=56, max_new_tokens=4)
    config.optimizer.update(name="adamw", warmup=0)
    config.micro_batch.tokens = 64
    (row,) = (row for row in mimo_jax.train(config, tmp_path / "run") if "logprob_gap" in row)
    assert row["logprob_gap"] < 1e-5 and row["grad_norm"] > 0
    seen = [s.contexts[-1].media for sample in read_rollouts(tmp_path / "run", 1) for s in sample.sequences]
    assert {inset.item.media for (inset,) in seen} == {picture(seed=1), picture(seed=2)}


def test_a_result_of_millions_of_tokens_only_fills_the_context(tmp_path):
    film = dataclasses.replace(open_media(mp4(), "video", ""), height=64, width=64, seconds=3600.0)
    row = {"prompt": "Go", "exhibits": [[{"type": "video", "video": film}] * 16]}
    (sequence,) = play(tmp_path, row).sequences
    assert sequence.failure is None and sequence.scores["agent/out_of_budget"] == 1
