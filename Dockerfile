# The full image has the compiler that Faust needs on Arm, where it has no wheel.
FROM python:3.13 AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/warmstart \
    && /opt/warmstart/bin/pip install --no-cache-dir --constraint constraints.txt .

FROM python:3.13-slim
# LightGBM links to the system's OpenMP.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --home-dir /var/lib/warmstart --create-home warmstart
COPY --from=build /opt/warmstart /opt/warmstart
COPY deploy/first-model /opt/warmstart/bin/first-model
ENV PATH=/opt/warmstart/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    NUMBA_CACHE_DIR=/var/lib/warmstart/kernels \
    WARMSTART_MODEL=/var/lib/warmstart/model
USER 10001
WORKDIR /var/lib/warmstart
CMD ["warmstart", "worker"]
