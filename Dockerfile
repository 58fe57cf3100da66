# Any image with Python 3.11 or later and its venv module will do.
ARG BASE=python:3.13.17-slim-trixie

FROM ${BASE} AS build
RUN python3 -m venv /opt/uv && /opt/uv/bin/pip install --no-cache-dir uv==0.13.15
ENV UV_PROJECT_ENVIRONMENT=/opt/gateway UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1 UV_PYTHON_DOWNLOADS=never
WORKDIR /source
# The dependencies first, so that a change to the code reuses their layer.
COPY pyproject.toml uv.lock ./
RUN /opt/uv/bin/uv sync --frozen --no-default-groups --extra grpc --extra otel --extra store --no-install-project
COPY README.md ./
COPY config config
COPY gateway gateway
RUN /opt/uv/bin/uv sync --frozen --no-default-groups --extra grpc --extra otel --extra store --no-editable

FROM ${BASE}
COPY --from=build /opt/gateway /opt/gateway
ENV PATH=/opt/gateway/bin:$PATH
# A number, since Kubernetes cannot check runAsNonRoot against a name.
USER 10001:10001
EXPOSE 8700 8701
# With no shell, curl or proxy variable in the way.
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s CMD ["python", "-IS", "-c", \
  "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8701); c.request('GET', '/readyz'); assert c.getresponse().status == 200"]
ENTRYPOINT ["gateway"]
CMD ["serve", "/etc/gateway/plan.yaml", "--host", "0.0.0.0", "--admin-host", "0.0.0.0"]
