# docker build --target gateway     --tag duplexfleet-gateway .
# docker build --target worker-cpu  --tag duplexfleet-worker-cpu .
# docker build --target worker-cuda --tag duplexfleet-worker-cuda .
# docker build --target worker-mage --tag duplexfleet-worker-mage .
# docker build --target worker-slim --tag duplexfleet-worker-slim .

# Only worker-mage uses it. Its major version must be that of torch's CUDA.
ARG CUDA_TOOLKIT=nvidia/cuda:13.0.2-devel-ubuntu22.04

FROM python:3.11-slim-bookworm AS base
RUN useradd --uid 10001 --user-group --home-dir /tmp --no-create-home duplexfleet \
    && install --directory --owner duplexfleet --group duplexfleet /models
# Only /tmp and /models are written to, so the root file system can be read-only.
ENV HF_HOME=/models HOME=/tmp PYTHONUNBUFFERED=1
ENV PIP_CACHE_DIR=/var/cache/pip PIP_ROOT_USER_ACTION=ignore
COPY constraints.txt /etc/duplexfleet/constraints.txt
WORKDIR /tmp
ENTRYPOINT ["duplexfleet"]


# torch has a layer of its own, which a change to the source leaves alone.
FROM base AS torch-cpu
# CPU wheels come from PyTorch's index, which lacks the pinned versions of what they depend on.
RUN --mount=type=cache,target=/var/cache/pip \
    pip install --constraint /etc/duplexfleet/constraints.txt --no-deps \
    --index-url https://download.pytorch.org/whl/cpu torch


# The default wheel brings CUDA's libraries with it; the container runtime mounts the driver.
FROM base AS torch-cuda
# torch runs some operations through Triton, which compiles a launcher when one is first used.
# torch.compile looks for a C++ compiler too.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ \
    && rm -r /var/lib/apt/lists/*
# PyPI's wheel is for CUDA 13, which needs driver 580. For an older driver, name one of PyTorch's
# indexes, such as https://download.pytorch.org/whl/cu126. pip ranks its build above PyPI's.
ARG TORCH_INDEX=
RUN --mount=type=cache,target=/var/cache/pip \
    pip install --constraint /etc/duplexfleet/constraints.txt \
    ${TORCH_INDEX:+--extra-index-url "$TORCH_INDEX"} torch
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64


FROM torch-cpu AS worker-cpu
ARG EXTRAS=all
RUN --mount=type=cache,target=/var/cache/pip --mount=type=bind,target=/src \
    pip install --constraint /etc/duplexfleet/constraints.txt "/src[$EXTRAS]"
USER 10001:10001
CMD ["worker", "voice"]


FROM torch-cuda AS worker-cuda
ARG EXTRAS=all
RUN --mount=type=cache,target=/var/cache/pip --mount=type=bind,target=/src \
    pip install --constraint /etc/duplexfleet/constraints.txt "/src[$EXTRAS]"
USER 10001:10001
CMD ["worker", "voice"]


FROM ${CUDA_TOOLKIT} AS cuda-toolkit


# Mage-VL's gate needs mamba-ssm's kernel, which must be compiled against the torch that runs it.
FROM torch-cuda AS mamba-wheel
ENV CUDA_HOME=/opt/cuda MAMBA_FORCE_BUILD=TRUE MAX_JOBS=4
RUN --mount=type=cache,target=/var/cache/pip \
    pip install --constraint /etc/duplexfleet/constraints.txt ninja packaging setuptools wheel
# This release asks for C++17. Its maintainers have since changed that to C++20 for torch 2.13.
RUN --mount=type=bind,from=cuda-toolkit,source=/usr/local/cuda,target=/opt/cuda \
    pip download --no-build-isolation --no-deps --no-binary mamba-ssm mamba-ssm==2.3.2.post1 \
    && tar --extract --file mamba_ssm-*.tar.gz \
    && sed --in-place 's/c++17/c++20/' mamba_ssm-*/setup.py \
    && pip wheel --no-build-isolation --no-deps --wheel-dir /wheels ./mamba_ssm-*/


FROM torch-cuda AS worker-mage
ARG TORCH_INDEX=
RUN --mount=type=cache,target=/var/cache/pip --mount=type=bind,target=/src \
    --mount=type=bind,from=mamba-wheel,source=/wheels,target=/wheels \
    pip install --constraint /etc/duplexfleet/constraints.txt \
    ${TORCH_INDEX:+--extra-index-url "$TORCH_INDEX"} /wheels/*.whl "/src[mage,otel]"
USER 10001:10001
CMD ["worker", "vision"]


# No torch. It is for a voice worker whose three stages are all on servers.
FROM base AS worker-slim
RUN --mount=type=cache,target=/var/cache/pip \
    pip install --constraint /etc/duplexfleet/constraints.txt --no-deps silero-vad
RUN --mount=type=cache,target=/var/cache/pip --mount=type=bind,target=/src \
    pip install --constraint /etc/duplexfleet/constraints.txt "/src[voice-core,otel]"
USER 10001:10001
CMD ["worker", "voice"]


# No torch. It also runs the jobs and the operator's commands.
FROM base AS gateway
RUN --mount=type=cache,target=/var/cache/pip --mount=type=bind,target=/src \
    pip install --constraint /etc/duplexfleet/constraints.txt "/src[otel,webrtc]"
USER 10001:10001
ENV DUPLEXFLEET_HOST=0.0.0.0
EXPOSE 8090
CMD ["gateway"]
