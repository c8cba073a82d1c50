# CPU:   docker build -t hvdtrain .
# CUDA:  docker build -t hvdtrain:cuda --build-arg VARIANT=cuda \
#          --build-arg BUILD_IMAGE=nvidia/cuda:12.6.3-devel-ubuntu24.04 \
#          --build-arg BASE_IMAGE=nvidia/cuda:12.6.3-runtime-ubuntu24.04 .
#        For V100s, add --build-arg HOROVOD_BUILD_CUDA_CC_LIST=70, which also chooses a cuDNN for them.
# Run:   docker run --rm -v "$PWD:/work" --user "$(id -u)" hvdtrain horovodrun -np 2 python -m hvdtrain
# Any Debian or Ubuntu base with Python 3.11 to 3.13 will do.
ARG BASE_IMAGE=debian:bookworm-slim
ARG BUILD_IMAGE=${BASE_IMAGE}

FROM ${BUILD_IMAGE} AS build
ARG VARIANT=cpu
ARG HOROVOD_BUILD_CUDA_CC_LIST
ENV DEBIAN_FRONTEND=noninteractive PATH=/opt/hvdtrain/bin:$PATH PIP_NO_CACHE_DIR=1
RUN apt-get update && apt-get install -y --no-install-recommends \
      ca-certificates cmake g++ libopenmpi-dev make openmpi-bin python3-dev python3-venv
COPY setup.py pyproject.toml README.md /source/
COPY hvdtrain /source/hvdtrain
# Fixed flags, since Horovod would otherwise take them from the build host's processor.
RUN python3 -m venv /opt/hvdtrain \
    && if [ "$(uname -m)" = x86_64 ]; then export HOROVOD_BUILD_ARCH_FLAGS="-mavx -mf16c -mfma"; fi \
    && pip install "/source[tensorflow]" \
    && case "$VARIANT" in \
         cpu) hvdtrain install-horovod ;; \
         cuda) hvdtrain install-horovod --gpu ;; \
         *) echo "VARIANT must be cpu or cuda" >&2; exit 2 ;; \
       esac \
    && rm -rf /opt/hvdtrain/lib/python3*/site-packages/tensorflow/include

FROM ${BASE_IMAGE}
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
         ca-certificates openmpi-bin openssh-client python3 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home trainer \
    && install -d -o trainer /work
COPY --from=build /opt/hvdtrain /opt/hvdtrain
# Containers forbid the cross-process copies that Open MPI tries first.
ENV PATH=/opt/hvdtrain/bin:$PATH OMPI_MCA_btl_vader_single_copy_mechanism=none
USER trainer
WORKDIR /work
CMD ["python", "-m", "hvdtrain"]
