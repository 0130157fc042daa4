# From the repository's root: docker build -f worker/Dockerfile -t ggufleet-worker .
# CUDA's compiler comes in a wheel and the driver from the host. With no driver, it uses the CPU.
FROM python:3.11-slim-bookworm AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++
ENV PATH=/opt/ggufleet/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /src
# For drivers before 580: --build-arg CUDA=12
ARG CUDA=13
COPY pyproject.toml worker/requirements.txt worker/requirements-cuda12.txt ./
COPY scripts/install_cuda.py scripts/
RUN if [ "$CUDA" = 12 ]; then mv requirements-cuda12.txt requirements.txt; fi \
 && python -m venv /opt/ggufleet \
 && PIP_CONSTRAINT=requirements.txt /opt/ggufleet/bin/python scripts/install_cuda.py \
      --without-gpu --cuda $CUDA \
 && /opt/ggufleet/bin/pip install --no-deps -r requirements.txt
COPY . ./
RUN pip install --no-deps . && pip check

FROM python:3.11-slim-bookworm
COPY --from=build /opt/ggufleet /opt/ggufleet
# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --home-dir /var/lib/ggufleet ggufleet \
 && install -d -o ggufleet -g ggufleet /var/lib/ggufleet /cache/models /cache/kernels
ENV PATH=/opt/ggufleet/bin:$PATH GGUFLEET_HOST=0.0.0.0 GGUFLEET_HTTP_PORT=8080
ENV HF_HOME=/cache/models GGUFLEET_KERNEL_CACHE=/cache/kernels
# "utility" brings NVML, for the GPU's use, power and temperature.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and does not run ldconfig.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib
USER 10001
EXPOSE 50052 8080
ENTRYPOINT ["ggufleet", "worker"]
