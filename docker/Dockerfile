# The CUDA kernels are built with the nvcc of BUILD_IMAGE, or else that of NVIDIA's wheels.
# Both images must be one release of Debian or Ubuntu.
ARG BUILD_IMAGE=debian:bookworm-slim
ARG RUN_IMAGE=debian:bookworm-slim

FROM ${BUILD_IMAGE} AS build
COPY . /source
RUN /source/docker/build.sh

FROM ${RUN_IMAGE}
COPY --from=build /opt/weightsync /opt/weightsync
RUN /opt/weightsync/runtime.sh
ENV PATH=/opt/weightsync/venv/bin:${PATH}
USER 10001
WORKDIR /opt/weightsync
CMD ["weightsync", "--help"]
