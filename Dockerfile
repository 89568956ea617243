# Images with torch and apex installed. Choose one with --target: ascend (the default), cpu or cuda.
# Each compiles the wheel in a stage of its own, so that the sources and build files stay out of the image.
# Nothing here needs BuildKit, which the Docker of many Ascend hosts predates. See docs/docker.md.

ARG CANN_IMAGE=ascendai/cann:9.0.0-910b-ubuntu22.04-py3.11
ARG PYTHON_IMAGE=python:3.12-slim-bookworm


FROM ${CANN_IMAGE} AS ascend-torch
ARG PIP_INDEX_URL
ARG PIP_EXTRA_INDEX_URL
ARG TORCH_VERSION=2.7.1
ARG TORCH_NPU_VERSION=2.7.1.post4
# --no-deps, because torch_npu demands a torch labelled +cpu, which only PyTorch's own index has.
RUN python3 -m pip install --no-cache-dir "torch==${TORCH_VERSION}" "numpy>=1.21" "pyyaml>=6" \
 && python3 -m pip install --no-cache-dir --no-deps "torch_npu==${TORCH_NPU_VERSION}"

FROM ascend-torch AS ascend-wheel
ARG PIP_INDEX_URL
RUN python3 -m pip install --no-cache-dir "setuptools>=77" "ninja>=1.11"
COPY . /src
# Not isolated, because the extension is compiled against the installed torch and torch_npu.
RUN APEX_TARGET=ascend python3 -m pip wheel --no-build-isolation --no-deps --wheel-dir /wheels /src

FROM ascend-torch AS ascend
COPY --from=ascend-wheel /wheels /opt/apex
RUN python3 -m pip install --no-cache-dir --no-deps /opt/apex/apex-*.whl
CMD ["bash"]


# The kernels need OpenMP; Triton and torch.compile need a compiler at run time.
FROM ${PYTHON_IMAGE} AS toolchain
# hadolint ignore=DL3008
RUN apt-get update \
 && apt-get install --yes --no-install-recommends g++ \
 && rm -rf /var/lib/apt/lists/*
CMD ["bash"]

FROM toolchain AS torch
ARG PIP_INDEX_URL
ARG PIP_EXTRA_INDEX_URL
ARG TORCH_VERSION=2.13.0
RUN python3 -m pip install --no-cache-dir "torch==${TORCH_VERSION}" "numpy>=1.21"

FROM toolchain AS cpu-wheel
ARG PIP_INDEX_URL
COPY . /src
RUN APEX_TARGET=cpu python3 -m pip wheel --no-deps --wheel-dir /wheels /src

FROM torch AS cpu
COPY --from=cpu-wheel /wheels /opt/apex
RUN python3 -m pip install --no-cache-dir --no-deps /opt/apex/apex-*.whl


FROM toolchain AS cuda-wheel
ARG PIP_INDEX_URL
COPY . /src
RUN APEX_TARGET=cuda python3 -m pip wheel --no-deps --wheel-dir /wheels /src

# torch's wheel brings CUDA and Triton, so the host supplies only the driver.
FROM torch AS cuda
ARG PIP_INDEX_URL
COPY --from=cuda-wheel /wheels /opt/apex
RUN python3 -m pip install --no-cache-dir /opt/apex/apex-*.whl


# Without --target, Docker builds the last stage.
FROM ascend
