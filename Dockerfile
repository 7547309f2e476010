# Any image with Python 3.11 or newer, its venv module and glibc will do as the base.
ARG BASE_IMAGE=python:3.11-slim-bookworm

FROM ${BASE_IMAGE} AS build
ENV PATH=/opt/sparse8/bin:$PATH \
    PIP_NO_CACHE_DIR=1
WORKDIR /src
COPY docker/requirements.lock .
RUN python3 -m venv /opt/sparse8 \
    && pip install --no-deps --only-binary :all: --requirement requirements.lock
COPY pyproject.toml README.md ./
COPY models models
COPY service service
# `pip check` fails the build when the lock no longer meets pyproject.toml: run `make lock`.
# The kernels are built for every CPU path, so the image starts at once on any host.
RUN pip install --no-deps . \
    && pip check \
    && python -m sparse8.kernels.prebuild /opt/sparse8/kernels \
    && chmod -R a+rX /opt/sparse8/kernels

FROM ${BASE_IMAGE}
COPY --from=build /opt/sparse8 /opt/sparse8
# Writable by whichever user id the platform assigns.
RUN install -d -m 777 /data
ENV PATH=/opt/sparse8/bin:$PATH \
    SPARSE8_HOST=0.0.0.0 \
    SPARSE8_PORT=8000 \
    SPARSE8_STORE=/data \
    SPARSE8_PREBUILT=/opt/sparse8/kernels \
    SPARSE8_CACHE_DIR=/tmp/sparse8
USER 10001:10001
VOLUME /data
# gRPC is off until SPARSE8_GRPC_PORT is set.
EXPOSE 8000 8001
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s CMD ["python", "-c", \
    "import httpx, os; httpx.get(f\"http://127.0.0.1:{os.environ['SPARSE8_PORT']}/v2/health/ready\", trust_env=False).raise_for_status()"]
ENTRYPOINT ["sparse8"]
CMD ["serve"]
