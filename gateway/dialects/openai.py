"""OpenAI-compatible servers: vLLM first, and llama-server, SGLang, TEI and Ollama."""

import re
from typing import Any

from gateway.core import headers as h
from gateway.core.body import Unparsed
from gateway.core.call import Call
from gateway.core.priority import Priority
from gateway.core.reply import Reply, json_reply
from gateway.dialects.batching.embeddings import Embeddings
from gateway.dialects.generation.chat import Chat, Completions, error_document
from gateway.dialects.generation.messages import Messages
from gateway.dialects.generation.request import Generation
from gateway.dialects.generation.responses import Responses
from gateway.dialects.http import SAFE_METHODS, Dialect, Role
from gateway.dialects.unedited import pass_unedited

_GENERATION: dict[str, type[Generation]] = {
    "/chat/completions": Chat,
    "/completions": Completions,
    "/responses": Responses,
    "/messages": Messages,
}
_OPERATIONS = dict.fromkeys(_GENERATION, "chat") | {"/completions": "text_completion", "/embeddings": "embeddings"}
_API = r"/(chat/completions|completions|responses|messages|embeddings|models|audio/\w+)(/.*)?"
_BARE_API = re.compile(_API)

_STATELESS = re.compile(
    r"(/v[12])?/(chat/completions(/batch)?|completions?|responses|messages|audio/\w+|embed(dings?|_sparse|_all)?"
    r"|pooling|classify|score|rerank(ing)?|predict|similarity|infill|generate|generative_scoring|moderations)"
    r"|/api/(chat|generate|embed|embeddings)|/cohere/v2/chat|/inference/v1/generate"
)
_TOKEN_TOOLS = re.compile(
    r"(/v1)?/(tokenize|detokenize|apply-template|messages/count_tokens|[\w/]+/(de)?render)|/api/show"
)
_STORED_STATE = re.compile(r"(/v1)?/(responses/.+|(files|batches|uploads|conversations|vector_stores)(/.*)?)")
_STATUS = re.compile(
    r"/(|health(_generate)?|ready|readyz|ping|metrics|version|load|info|props|tokenizer_info|models(/.*)?"
    r"|api/(tags|version|ps)|get_model_info|model_info)"
)
_VERSIONED_OPERATOR = re.compile(r"/v\d/((un)?load_lora_adapter.*|models/(un)?load)", re.IGNORECASE)


def _unversioned(route: str) -> str:
    return route.removeprefix("/v1")


class OpenAI(Dialect):
    identity_path = "/v1/models"
    health_path = "/health"  # vLLM still lists its models after its engine has died
    reads_requests = True

    def role(self, method: str, route: str) -> Role:
        # Each vLLM release adds operator routes, and its API key guards only /v1 and /v2.
        # So outside those two, whatever is not known to be harmless counts as one.
        is_read = method in SAFE_METHODS
        if _VERSIONED_OPERATOR.fullmatch(route):
            return Role.OPERATOR
        if _STATELESS.fullmatch(route):
            return Role.STAGE if method == "POST" else Role.SIDE
        if _TOKEN_TOOLS.fullmatch(route) or _STORED_STATE.fullmatch(route) or (is_read and _STATUS.fullmatch(route)):
            return Role.SIDE
        if route.startswith(("/v1/", "/v2/")):
            return Role.STAGE if method == "POST" else Role.SIDE
        return Role.OPERATOR

    def locate(self, base_url: str, path: str) -> str:
        # People copy the SDK's base URL, /v1 included, yet /health and /tokenize lie outside it.
        if base_url.endswith("/v1") and not base_url.endswith("//v1") and not _BARE_API.fullmatch(path):
            return base_url.removesuffix("/v1") + path
        return super().locate(base_url, path)

    def wants_whole_body(self, call: Call) -> bool:
        return not h.media_type(call.headers).startswith((b"multipart/", b"audio/"))

    def is_repeatable(self, call: Call) -> bool:
        if _unversioned(call.route) == "/responses" and call.method == "POST":
            return call.document is not None and not Responses.keeps_state(call.document)
        return super().is_repeatable(call) or bool(
            _STATELESS.fullmatch(call.route) or _TOKEN_TOOLS.fullmatch(call.route)
        )

    def with_model(self, call: Call, model: str) -> Call | None:
        if call.document is not None and _STATELESS.fullmatch(call.route):
            return call.with_document(call.document | {"model": model})
        return super().with_model(call, model)

    def forwarded(self, call: Call, priority: Priority | None, left_s: float | None) -> Call:
        if priority is None:
            return call
        # vLLM's default is 0 and lower goes first. On generation routes its header overrides the body.
        number = priority - Priority.NORMAL
        call = call._replace(headers=h.replaced(call.headers, b"x-vllm-priority", b"%d" % number))
        if call.document is not None:
            return call.with_document(call.document | {"priority": number})
        if call.body is None or not self.wants_whole_body(call):
            return call
        return pass_unedited(call, call.body.content, guards_priority=True)

    def batchable(self, call: Call) -> Embeddings | None:
        return Embeddings.of(call) if _unversioned(call.route) == "/embeddings" else None

    def operation(self, call: Call) -> str | None:
        return _OPERATIONS.get(_unversioned(call.route))

    def generation(self, call: Call) -> Generation | None:
        api = _GENERATION.get(_unversioned(call.route))
        return api(call) if api and call.method == "POST" else None

    def neutral_answer(self, call: Call) -> Reply | None:
        if call.route.endswith(("/rerank", "/reranking")) and call.document is not None:
            return _input_order(call.document)
        return self.text_answer(call, "")

    def text_answer(self, call: Call, text: str) -> Reply | None:
        generation = self.generation(call)
        return generation.reply_with(generation.compose(text)) if generation else None

    def error(self, route: str, status: int, code: str, message: str) -> Reply:
        shape = Messages.error_document if _unversioned(route).startswith("/messages") else error_document
        return json_reply(shape(status, code, message), status)


def _input_order(request: dict[str, Any]) -> Reply | None:
    """Every score is 0, so a stable sort keeps the order and nothing pretends to be relevant."""
    if isinstance(texts := request.get("texts"), list):  # TEI's own shape
        return json_reply([{"index": index, "score": 0.0} for index in range(len(texts))])
    documents, top_n = request.get("documents"), request.get("top_n")
    if isinstance(documents, Unparsed) and documents.items:
        documents = [None] * documents.items
    if not isinstance(documents, list):
        return None
    results = [
        {"index": index, "document": {"text": each} if isinstance(each, str) else each, "relevance_score": 0.0}
        for index, each in enumerate(documents[: top_n if isinstance(top_n, int) and top_n > 0 else None])
    ]
    usage = {"prompt_tokens": 0, "total_tokens": 0}
    return json_reply({"id": "rerank-skipped", "model": request.get("model") or "", "usage": usage, "results": results})
