# vLLM's own image, with weightsync installed beside it. It is built within that image, so that it
# has the same Python and libraries. The plugin stages on the host, and so needs no CUDA kernels.
ARG VLLM_IMAGE=vllm/vllm-openai:v0.35.0

FROM ${VLLM_IMAGE}
RUN --mount=target=/source /source/docker/beside_vllm.sh
