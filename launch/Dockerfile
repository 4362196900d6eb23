# From the checkout's root: docker build --platform=linux/amd64 -f launch/Dockerfile -t IMAGE .
# The Python that requirements.lock is made for.
FROM python:3.11-slim

# For GPUs, "cuda" (CUDA 13, driver 580 or later) or "cuda12" (driver 525 or later).
ARG EXTRAS=tpu
ENV PYTHONUNBUFFERED=1
WORKDIR /app

COPY pyproject.toml requirements.lock README.md LICENSE ./
COPY jaxrl jaxrl
RUN pip install --no-cache-dir --constraint requirements.lock --editable ".[${EXTRAS}]"

# Configs and rewards come last, so that a change to them installs nothing. See .dockerignore.
COPY . .
ENTRYPOINT ["jaxrl"]
