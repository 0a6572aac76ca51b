# From the repository's root: docker build -f infra/deploy/Dockerfile .
FROM python:3.11.16-slim-bookworm AS build
# ".[deep]" adds the pretrained models' runtime.
ARG PACKAGE=.
# The embedded ClickHouse is most of an installation's size, and a stack with a server never loads it.
ARG WITHOUT=chdb
RUN python -m venv /opt/uv && /opt/uv/bin/pip install --quiet uv==0.14.0
WORKDIR /source
COPY . .
RUN python -m venv --without-pip /opt/customs \
    && echo "$WITHOUT" > without.txt \
    && /opt/uv/bin/uv pip install --quiet --python /opt/customs --compile-bytecode \
        --constraints constraints.txt --excludes without.txt "$PACKAGE" \
    && mkdir -p /var/lib/customs/data /var/lib/customs/keys

FROM python:3.11.16-slim-bookworm
COPY --from=build /opt/customs /opt/customs
# A new volume takes its owner from the folder that it covers.
COPY --from=build --chown=10001:10001 /var/lib/customs /var/lib/customs
ENV PATH=/opt/customs/bin:$PATH HOME=/var/lib/customs/data PYTHONUNBUFFERED=1
USER 10001:10001
# Every command reads customs.yaml from here.
WORKDIR /etc/customs
CMD ["customs", "gateway"]
