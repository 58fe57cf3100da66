"""A server's list of models: the names that it answers to, and the union of several servers' lists."""

from gateway.core.bodies.body import Document, short_name

LIST_ROUTES = ("/models", "/api/tags")

_LISTS = {"data": "id", "models": "name"}  # each with its entries' key. Ollama has the second, and llama-server both.
_MAX_MODELS = 10_000  # memory bound: a server may hold thousands of LoRA adapters


def canonical(model: str) -> str:
    """Ollama ignores case, and takes a name with no tag for its `latest`."""
    return model.casefold().removesuffix(":latest")


def names_in(listing: Document | None) -> frozenset[str] | None:
    """None if it names no model, as while a server is loading. vLLM lists its LoRA adapters as models."""
    names: list[object] = []
    for entry in _entries(listing or {}, "data")[:_MAX_MODELS]:
        aliases = entry.get("aliases")  # llama-server's
        names += [entry["id"], *(aliases[:_MAX_MODELS] if isinstance(aliases, list) else ())]
    return frozenset(map(canonical, filter(None, map(short_name, names[:_MAX_MODELS])))) or None


def union(listings: list[Document]) -> Document:
    """The first listing, with each entry of the others that it lacks."""
    merged = dict(listings[0])
    for key, name in _LISTS.items():
        entries: dict[str, Document] = {}
        for entry in (entry for listing in listings for entry in _entries(listing, key)):
            entries.setdefault(entry[name], entry)
        merged |= {key: list(entries.values())} if entries else {}
    return merged


def _entries(listing: Document, key: str) -> list[Document]:
    listed = listing.get(key)
    entries = listed if isinstance(listed, list) else []
    return [each for each in entries if isinstance(each, dict) and isinstance(each.get(_LISTS[key]), str)]
