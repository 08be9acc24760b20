# The locked dependencies of makelm; its own source is mounted at run time.
# `makelm containers` gathers the build context: install.sh, runtime.txt and wheels/.
ARG BASE_IMAGE=python:3.11-bookworm
FROM ${BASE_IMAGE}

ARG VARIANT=cpu
ARG TORCH_BUILD=default
COPY install.sh runtime.txt /opt/makelm/
RUN --mount=type=bind,source=wheels,target=/run/wheels \
    --mount=type=secret,id=ca \
    --mount=type=secret,id=pip \
    sh /opt/makelm/install.sh "${VARIANT}" "${TORCH_BUILD}"

ENV PATH=/opt/makelm/venv/bin:${PATH}
CMD ["python"]
