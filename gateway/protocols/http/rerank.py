"""What `skip` answers for a reranker: the input order, in the shape that the server would have used."""

from gateway.core import Reply, json_reply
from gateway.core.bodies.body import Document, Unparsed, short_name
from gateway.protocols.budget_field import SKIPPED

_MAX_DOCUMENTS = 10_000  # the answer is built on the event loop


def input_order(request: Document, *, as_bare_list: bool) -> Reply | None:
    """Rank documents as they came. Every score is 0, so a stable sort keeps the order and none seems relevant."""
    if (texts := _listed(request.get("texts"))) is not None:  # only TEI takes these
        return json_reply([{"index": index, "score": 0.0} for index in range(len(texts))])
    documents, top_n = _listed(request.get("documents")), request.get("top_n")
    if documents is None:
        return None
    kept = enumerate(documents[: top_n if isinstance(top_n, int) and top_n > 0 else None])
    if as_bare_list:  # as SGLang
        echoes = request.get("return_documents") is not False
        ranks = [{"score": 0.0, "index": at} | ({"document": each} if echoes and each else {}) for at, each in kept]
        return json_reply(ranks)
    results = [
        {"index": index, "document": {"text": each} if isinstance(each, str) else each, "relevance_score": 0.0}
        for index, each in kept
    ]
    head = {"id": "rerank-skipped", "model": short_name(request.get("model"))}
    return json_reply(head | {"usage": {"prompt_tokens": 0, "total_tokens": 0}, "results": results} | SKIPPED)


def _listed(value: object) -> list[object] | None:
    """Return a value if it is a list. One that was too large to parse becomes a list of as many Nones."""
    if isinstance(value, Unparsed) and 0 < value.items <= _MAX_DOCUMENTS:
        return [None] * value.items
    return value if isinstance(value, list) else None
