"""OpenTelemetry traces. The SDK is not even imported unless the standard variables ask for them."""

from collections.abc import Mapping, MutableMapping
from importlib.metadata import entry_points
from typing import Literal, NamedTuple
from urllib.parse import urlsplit


class CannotTrace(Exception):
    pass


class Destination(NamedTuple):
    protocol: Literal["grpc", "http/protobuf"]
    host: str  # with its port, and never a credential


def destination(environment: Mapping[str, str]) -> Destination | None:
    """Return where traces go, or None if they are off. The exporter reads the variables for headers and TLS itself."""

    def setting(name: str) -> str:
        values = (environment.get(f"OTEL_EXPORTER_OTLP_{signal}{name}", "").strip() for signal in ("TRACES_", ""))
        return next(filter(None, values), "")

    exporters = {name.strip() for name in environment.get("OTEL_TRACES_EXPORTER", "").lower().split(",")} - {""}
    is_disabled = environment.get("OTEL_SDK_DISABLED", "").strip().lower() == "true" or exporters == {"none"}
    endpoint = setting("ENDPOINT")
    if is_disabled or not (exporters or endpoint):
        return None
    if exporters and "otlp" not in exporters:
        raise CannotTrace("OTEL_TRACES_EXPORTER names an exporter that the gateway lacks. Set it to otlp.")
    try:
        host = urlsplit(endpoint if "://" in endpoint else f"//{endpoint}").netloc.rpartition("@")[2]
    except ValueError:
        raise CannotTrace("OTEL_EXPORTER_OTLP_ENDPOINT is not a URL. Write it like http://jaeger:4318.") from None
    # SDKs differ in their default, so many set-ups name only gRPC's port.
    match setting("PROTOCOL").lower() or ("grpc" if host.endswith(":4317") else "http/protobuf"):
        case "grpc":
            return Destination("grpc", host or "localhost:4317")
        case "http/protobuf" if endpoint and not endpoint.lower().startswith(("http://", "https://")):
            raise CannotTrace("OTEL_EXPORTER_OTLP_ENDPOINT has no scheme. Write it like http://jaeger:4318.")
        case "http/protobuf":
            return Destination("http/protobuf", host or "localhost:4318")
        case other:
            raise CannotTrace(f"OTEL_EXPORTER_OTLP_PROTOCOL is {other[:40]!r}. Set it to http/protobuf or grpc.")


def drop_unknown_propagators(environment: MutableMapping[str, str]) -> list[str]:
    """Remove unknown names from OTEL_PROPAGATORS and return them. With one there, even importing FastAPI fails."""
    asked = [name.strip() for name in environment.get("OTEL_PROPAGATORS", "").lower().split(",") if name.strip()]
    installed = entry_points(group="opentelemetry_propagator").names if asked else ()
    known = {"none", "tracecontext", "baggage", *installed}
    if kept := [name for name in asked if name in known]:
        environment["OTEL_PROPAGATORS"] = ",".join(kept)
    else:
        environment.pop("OTEL_PROPAGATORS", None)
    return [name for name in asked if name not in known]
