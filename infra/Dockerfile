# From the repository's root:
#   docker build -f infra/Dockerfile --target cpu -t batchmill:cpu .
#   docker build -f infra/Dockerfile --target cuda -t batchmill:cuda .
ARG PYTHON=3.11
ARG TORCH=2.13.0

FROM python:${PYTHON}-bookworm AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source

FROM python:${PYTHON}-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1 HF_HOME=/home/batchmill/.cache/huggingface
RUN useradd --create-home --uid 10001 batchmill \
 && install -d -o batchmill /home/batchmill/.cache
WORKDIR /home/batchmill
ENTRYPOINT ["batchmill"]

# PyPI's torch brings the CUDA libraries, and the host its driver: version 580 or later, for CUDA 13.
# Triton compiles with gcc.
FROM base AS cuda
ARG TORCH
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and does not tell the loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
RUN apt-get update \
 && apt-get install -y --no-install-recommends gcc libc6-dev \
 && rm -rf /var/lib/apt/lists/*
RUN pip install torch==${TORCH}
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install /wheel/*.whl
USER 10001
CMD ["worker", "--device", "cuda", "--no-fallback"]

FROM base AS cpu
ARG TORCH
RUN pip install torch==${TORCH} --index-url https://download.pytorch.org/whl/cpu
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install /wheel/*.whl
USER 10001
CMD ["worker", "--device", "cpu"]
