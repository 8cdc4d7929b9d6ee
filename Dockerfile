# One image for the API and the workers. docs/deploying.md shows how to add your own functions.
ARG BASE=python:3.15-slim

FROM ${BASE} AS build
WORKDIR /src
# The dependencies first, so that a change to the code reuses their layer.
COPY pyproject.toml constraints.txt ./
RUN python -m venv /opt/uv \
 && /opt/uv/bin/pip install --no-cache-dir --constraint constraints.txt uv \
 && python -m venv /opt/agentfn \
 && /opt/uv/bin/uv pip install --python /opt/agentfn --no-cache --compile-bytecode \
      --constraint constraints.txt --requirement pyproject.toml --extra otel
COPY README.md ./
COPY app app
COPY agents agents
RUN /opt/agentfn/bin/pip install --no-cache-dir --no-deps . && mkdir /data

FROM ${BASE}
COPY --from=build /opt/agentfn /opt/agentfn
COPY --from=build --chown=10001:10001 /data /data
ENV PATH=/opt/agentfn/bin:$PATH \
    HOME=/tmp \
    PYTHONUNBUFFERED=1 \
    AGENTFN_HOST=0.0.0.0 \
    AGENTFN_DATA_DIR=/data
# /app/agents and /app/agentfn.toml are used if they exist.
WORKDIR /app
USER 10001:10001
EXPOSE 8000
ENTRYPOINT ["agentfn"]
CMD ["serve"]
