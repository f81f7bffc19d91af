# vLLM's own image, with weightsync installed beside it. It is built within that image, so that it
# has the same Python and libraries.
ARG VLLM_IMAGE=vllm/vllm-openai:v0.36.0

FROM ${VLLM_IMAGE}
RUN --mount=target=/source /source/docker/beside_vllm.sh
