# From the repository's root. For an NVIDIA GPU:
#
#   docker build -f deploy/Dockerfile -t lockstep:cuda .
#
# For the CPU alone:
#
#   docker build -f deploy/Dockerfile -t lockstep:cpu --build-arg LOCKSTEP_CUDA=OFF \
#     --build-arg BUILD_IMAGE=debian:12-slim --build-arg RUNTIME_IMAGE=debian:12-slim .
#
# Both images must be of one release, because the .deb depends on that release's libraries.
# NVIDIA's `base` images have neither cuBLASLt nor NCCL, and some `runtime` images lack NCCL.
ARG BUILD_IMAGE=nvidia/cuda:13.0.2-devel-ubuntu24.04
ARG RUNTIME_IMAGE=nvidia/cuda:13.0.2-runtime-ubuntu24.04
ARG LOCKSTEP_CUDA=ON

FROM ${BUILD_IMAGE} AS build
ARG LOCKSTEP_CUDA
WORKDIR /src
# These come first, so that a change to the sources does not install the packages again.
COPY pyproject.toml ./
COPY deploy/setup.sh deploy/has-nvidia-gpu.sh deploy/
RUN deploy/setup.sh deb
COPY . .
RUN cmake -S . -B build -G Ninja -DLOCKSTEP_TESTS=OFF -DLOCKSTEP_CUDA="$LOCKSTEP_CUDA" \
 && cmake --build build --parallel "$(nproc)" \
 && cpack --config build/CPackConfig.cmake

FROM ${RUNTIME_IMAGE}
ARG LOCKSTEP_CUDA
RUN [ "$LOCKSTEP_CUDA" = OFF ] || for library in libcublasLt.so libnccl.so.2; do \
      ldconfig -p | grep -qF "$library" \
      || { echo "RUNTIME_IMAGE has no $library: choose one that has it, such as the default" >&2; exit 1; }; \
    done
COPY --from=build /src/build/lockstep_*.deb /tmp/
RUN apt-get update -qq \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
      /tmp/lockstep_*.deb ca-certificates curl \
 && rm -rf /tmp/lockstep_*.deb /var/lib/apt/lists/* \
 && useradd --uid 10001 --user-group --no-log-init --shell /usr/sbin/nologin lockstep
COPY --chmod=755 deploy/healthcheck.sh /usr/local/bin/lockstep-healthcheck

ENV LOCKSTEP_MODEL=/model \
    LOCKSTEP_HOST=0.0.0.0 \
    LOCKSTEP_PORT=50051 \
    LOCKSTEP_HTTP_PORT=8080 \
    HF_HUB_CACHE=/hub
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
EXPOSE 50051 8080
# A large checkpoint takes minutes to load. The first success ends the start period.
HEALTHCHECK --interval=10s --timeout=10s --start-period=30m CMD ["lockstep-healthcheck"]
ENTRYPOINT ["lockstepd"]
