"""Views into an engine."""

from mimo_jax.sampling.media import Embeddings


def offloaded_bytes(engine):
    return sum(x.nbytes for parts in engine.replica.host._held.values() for x in parts.values())


def watch_encoding(monkeypatch):
    """A list that gains each item of media that an engine encodes."""
    items, encode = [], Embeddings._encoded

    def noting(self, *arguments):
        found = encode(self, *arguments)
        items.extend(found)
        return found

    monkeypatch.setattr(Embeddings, "_encoded", noting)
    return items
