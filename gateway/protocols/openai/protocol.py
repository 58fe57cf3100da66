"""OpenAI-compatible servers: vLLM first, and llama-server, SGLang, TEI and Ollama."""

import re
from urllib.parse import parse_qs

from gateway.core import Priority, Reply, Request, Trace, Traits, json_reply
from gateway.core.bodies.body import MAX_PARSED_BYTES, short_name
from gateway.core.http import headers as h
from gateway.protocols import errors, ollama
from gateway.protocols.framing import Framing
from gateway.protocols.generation.request import IMPLIED, Generation
from gateway.protocols.http.protocol import SAFE_METHODS, HttpProtocol, Role
from gateway.protocols.http.rerank import input_order
from gateway.protocols.openai.chat import Chat, Completions
from gateway.protocols.openai.embeddings import Embeddings
from gateway.protocols.openai.messages import Messages
from gateway.protocols.openai.model_list import LIST_ROUTES
from gateway.protocols.openai.responses import Responses
from gateway.protocols.priority_check import pass_unedited

_GENERATION: dict[str, type[Generation]] = {
    "/chat/completions": Chat,
    "/completions": Completions,
    "/responses": Responses,
    "/messages": Messages,
    "/api/chat": ollama.OllamaChat,
    "/api/generate": ollama.OllamaGenerate,
}
_OPERATIONS = {
    **dict.fromkeys(_GENERATION, "chat"),
    **dict.fromkeys(("/completions", "/api/generate"), "text_completion"),
    **dict.fromkeys(("/embeddings", "/api/embed"), "embeddings"),
}
# Searched for, since a call that names no known stage still has its prefix.
_OLLAMA_ROUTE = re.compile(r"/api/(?!v\d)\w+$")
_MESSAGES_ROUTE = re.compile(r"/messages(/count_tokens|/batches.*)?$")
_OWNER = re.compile(rb'"owned_by": ?"([^"]*)"')
_RERANKING = ("/rerank", "/reranking")
_AZURE = r"/openai(/deployments/[^/]+)?"
_AZURE_PREFIX = re.compile(f"^{_AZURE}")
_API = r"/(chat/completions|completions|responses|messages|embeddings|models|audio/\w+)(/.*)?"
_BARE_API = re.compile(_API)

_STATELESS = re.compile(
    rf"({_AZURE})?(/v[12])?/(chat/completions(/batch)?|completions?|responses|messages|audio/\w+"
    r"|embed(dings?|_sparse|_all)?|pooling"
    r"|classify|score|rerank(ing)?|predict|similarity|infill|generate|generative_scoring|moderations)"
    r"|/api/(chat|generate|embed|embeddings)|/cohere/v2/chat|/inference/v1/generate"
    r"|/(|invocations|encode|generate_stream|vertex|vertex_generate)"
)
_SCORING = re.compile(
    r"(/v2|/api)?/(embed(dings?|_sparse|_all)?|pooling|classify|score|rerank(ing)?|similarity|moderations)"
)
_TOKEN_TOOLS = re.compile(
    r"(/v1)?/(tokenize|detokenize|decode|chat_tokenize|apply-template|messages/count_tokens|[\w/]+/(de)?render)"
    r"|/api/show"
)
_STORED_STATE = re.compile(
    r"(/v1)?/((responses|chat/completions)(?=/)|files|batches|uploads|conversations|vector_stores|containers)"
    r"(/(?P<id>[^/]+).*)?"
)
_RESPONSE_ID = re.compile(rb'"id": ?"(resp[\w-]{1,196})"')
_STATUS = re.compile(
    r"/(|health(_generate)?|ready|readyz|ping|metrics|version|load|info|props|tokenizer_info|models(/.*)?"
    r"|api/(tags|version|ps)|get_model_info|model_info)"
)
_KSERVE_INFERENCE = re.compile(r"/v\d/models/[^/]+(:(predict|classify|regress|explain)|/(.+/)?(infer|generate\w*))")
# In a path under /v1: vLLM's load_lora_adapter, Triton's models/NAME/unload, and whatever else is named like them.
_MANAGEMENT_WORD = re.compile(
    r"(?<![a-z])((un|re)?load\w*|models?|loras?|adapters?|weights?|repository|pull|download|delete|switch|tuning"
    r"|sleep|wake|pause|resume|restart|shutdown|config|admin|internal)(?![a-z])",
    re.IGNORECASE,
)


def _bare(route: str) -> str:
    """Strip a route of its version, and of the prefix that Azure's clients add."""
    return (_AZURE_PREFIX.sub("", route) if route.startswith("/openai/") else route).removeprefix("/v1")


class OpenAI(HttpProtocol):
    identity_path = "/v1/models"
    health_path = "/health"  # vLLM still lists its models after its engine has died
    traits_path = identity_path
    reads_requests = generates = True
    checks_origin = loads_on_first_use = True  # Ollama does

    def role(self, method: str, route: str) -> Role:
        # Each vLLM release adds operator routes, and its API key guards only /v1 and /v2.
        # So outside those two, whatever is not known to be harmless counts as one.
        is_read, route = method in SAFE_METHODS, f"/v1{_bare(route)}" if route.startswith("/openai/") else route
        if route == "/" and not (is_read or method == "POST"):
            return Role.OPERATOR
        if _STATELESS.fullmatch(route):
            return Role.STAGE if method == "POST" else Role.SIDE
        if _TOKEN_TOOLS.fullmatch(route) or _STORED_STATE.fullmatch(route) or (is_read and _STATUS.fullmatch(route)):
            return Role.SIDE
        if not route.startswith(("/v1/", "/v2/")):
            return Role.OPERATOR
        if is_read:
            return Role.SIDE
        is_inference = _KSERVE_INFERENCE.fullmatch(route) or not _MANAGEMENT_WORD.search(route)
        return Role.STAGE if method == "POST" and is_inference else Role.OPERATOR

    def locate(self, base_url: str, path: str) -> str:
        # People copy the SDK's base URL, /v1 included, yet /health and /tokenize lie outside it.
        if base_url.endswith("/v1") and not base_url.endswith("//v1") and not _BARE_API.fullmatch(path):
            return base_url.removesuffix("/v1") + path
        return super().locate(base_url, path)

    def wants_whole_body(self, request: Request) -> bool:
        return not h.media_type(request.headers).startswith((b"multipart/", b"audio/"))

    def is_repeatable(self, request: Request) -> bool:
        if _bare(request.route) == "/responses" and request.method == "POST":
            return request.document is not None and not Responses.keeps_state(request.document)
        return super().is_repeatable(request) or bool(
            _STATELESS.fullmatch(request.route) or _TOKEN_TOOLS.fullmatch(request.route)
        )

    def is_cacheable(self, request: Request) -> bool:
        # `store` defaults to true, and each caller may go on from its response, or delete it.
        is_creation = request.method == "POST" and _bare(request.route) == "/responses"
        return not is_creation or (request.document or {}).get("store") is False

    def always_answers(self, request: Request) -> bool:
        # The transcript of silence, as plain text, is empty.
        return _STATELESS.fullmatch(request.route) is not None and "/audio/" not in request.route

    def shows_no_text(self, request: Request) -> bool:
        route, method = _bare(request.route), request.method
        known = {"GET": (_STATUS,), "POST": (_SCORING, _TOKEN_TOOLS), "DELETE": (_STORED_STATE,)}.get(method, ())
        return super().shows_no_text(request) or any(pattern.fullmatch(route) for pattern in known)

    def learn(self, traits: Traits, request: Request, body: bytes) -> None:
        # llama-server answers `texts` in TEI's shape, and `documents` in vLLM's.
        is_ranking = request.route.endswith(_RERANKING) and "documents" in (request.document or {})
        if is_ranking and (first := body[:64].lstrip()[:1]) in (b"[", b"{"):
            traits.ranks_in_bare_list = first == b"["
        elif request.route == self.traits_path and len(body) <= MAX_PARSED_BYTES:
            # Answers teach the same, but only after a call has gone wrong.
            owners = _OWNER.findall(body)
            traits.ranks_in_bare_list |= b"sglang" in owners
            if b"library" in owners:  # Ollama's name for models that have no other owner
                traits.ignored_limits = frozenset({"n_predict", "max_completion_tokens", IMPLIED})
                traits.ignores_tool_choice = True

    def stored_id(self, request: Request, *, is_side_call: bool) -> str | None:
        route = _bare(request.route)
        if route in ("/responses", "/responses/input_tokens", "/responses/compact"):
            return Responses.follows(request.document or {})
        found = _STORED_STATE.fullmatch(route) if is_side_call else None
        return None if found is None else short_name(found["id"]) or None

    def stored_as(self, request: Request, answer: bytes) -> str | None:
        found = request.route.endswith("/responses") and _RESPONSE_ID.search(answer, 0, MAX_PARSED_BYTES)
        return found[1].decode() if found else None

    def model(self, request: Request) -> str | None:
        if (route := _bare(request.route)).startswith("/models/") and request.method == "GET":
            return short_name(route.removeprefix("/models/"))
        if route == "/api/show" and (document := request.document) and "model" not in document:
            return short_name(document.get("name"))  # Ollama's older key
        in_query = request.query and parse_qs(request.query).get("model")  # as in a WebSocket's handshake
        return super().model(request) or (short_name(in_query[0]) if in_query else None)

    def lists_models(self, request: Request) -> bool:
        return request.method == "GET" and _bare(request.route) in LIST_ROUTES

    def with_model(self, request: Request, model: str) -> Request | None:
        if request.document is not None and _STATELESS.fullmatch(request.route):
            return request.with_document(request.document | {"model": model})
        return super().with_model(request, model)

    def forwarded(self, request: Request, priority: Priority | None, left_s: float | None, trace: Trace) -> Request:
        if priority is None:
            return request
        # vLLM's default is 0 and lower goes first. On generation routes its header overrides the body.
        number = priority - Priority.NORMAL
        request = request.with_headers(h.replaced(request.headers, b"x-vllm-priority", b"%d" % number))
        if request.document is not None:
            return request.with_document(request.document | {"priority": number})
        if request.body is None or not self.wants_whole_body(request):
            return request
        return pass_unedited(request, request.body.content, trace, guards_priority=True)

    def batchable(self, request: Request) -> Embeddings | None:
        return Embeddings.of(request) if _bare(request.route) == "/embeddings" else None

    def operation_name(self, request: Request) -> str | None:
        return _OPERATIONS.get(_bare(request.route))

    def _parse_generation(self, request: Request) -> Generation | None:
        api = _GENERATION.get(_bare(request.route))
        return api(request) if api and request.method == "POST" else None

    def framing(self, route: str) -> Framing:
        return _GENERATION[_bare(route)].framing

    def neutral_answer(self, request: Request, traits: Traits) -> Reply | None:
        if request.route.endswith(_RERANKING) and request.document is not None:
            return input_order(request.document, as_bare_list=traits.ranks_in_bare_list)
        return super().neutral_answer(request, traits)

    def error(self, route: str, status: int, code: str, message: str) -> Reply:
        shape = errors.anthropic_error if _MESSAGES_ROUTE.search(route) else errors.openai_error
        shape = errors.plain_error if _OLLAMA_ROUTE.search(route) else shape
        return json_reply(shape(status, code, message), status)
