"""An environment whose tool returns pictures, and a tokenizer that can mark them."""

import base64
import functools
import io

import av
import numpy as np
import soundfile
from support.chats import chat_tokenizer
from support.media import ENCODERS, RATE, noise

from mimo_jax.data.media.placeholders import special_tokens

GALLERY = '''
import contextlib
import mimo_jax

class Gallery(mimo_jax.Environment):
    """A row's `exhibits` are what the tool returns."""

    @contextlib.contextmanager
    def start(self, task):
        def look(n: int):
            """Looks."""
            return task.columns["exhibits"][n]

        yield mimo_jax.Episode(lambda answer: len(answer) % 3, [mimo_jax.tool(look)])

    def solution(self, task):
        return mimo_jax.Solution("Seen", (mimo_jax.ToolCall("look", {"n": 0}),))
'''


def gallery(folder):
    (folder / "gallery.py").write_text(GALLERY)
    return f"{folder}/gallery.py:Gallery"


def seeing_tokenizer():
    tokenizer = chat_tokenizer(specials=special_tokens(ENCODERS))
    tokenizer.encoders = ENCODERS
    return tokenizer


def look(n):
    return f"<tool_call><function=look><parameter=n>{n}</parameter></function></tool_call>"


@functools.cache
def mp4(spoilt=False):
    """Four seconds of 16 by 16. A spoilt one opens, and fails only after a thousand frames."""
    rate, options = 400 if spoilt else 2, {"preset": "ultrafast", "g": "9999", "threads": "1"}
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("libx264", rate, options, width=16, height=16)
        frames = (av.VideoFrame.from_ndarray(noise(16, 16, seed)) for seed in range(4 * rate))
        container.mux([packet for frame in (*frames, None) for packet in stream.encode(frame)])
    content = bytearray(file.getvalue())
    if spoilt:
        with av.open(io.BytesIO(content)) as container:
            start = [packet.pos for packet in container.demux()][1100]
        content[start : start + 4] = b"\xff" * 4  # Its length.
    return bytes(content)


def video_part(content):
    url = f"data:video/mp4;base64,{base64.b64encode(content).decode()}"
    return {"type": "video_url", "video_url": {"url": url}}


def not_numbers():
    soundfile.write(file := io.BytesIO(), np.full(RATE // 4, np.nan), RATE, "FLOAT", format="WAV")
    return file.getvalue()
