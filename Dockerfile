# An image for `slurm.container`. NOT YET BUILT, and never run on a GPU. These versions resolve
# together in a dry run that leaves out SGLang's CUDA kernel packages.
#   docker build -t asyncrl .
FROM nvidia/cuda:13.0.1-cudnn-devel-ubuntu24.04

RUN apt-get update \
    && apt-get install -y --no-install-recommends python3.12-venv python3.12-dev libnuma1 git \
    && rm -rf /var/lib/apt/lists/*
RUN python3.12 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH

COPY pyproject.toml README.md LICENSE /opt/asyncrl/
COPY asyncrl /opt/asyncrl/asyncrl
RUN pip install --no-cache-dir "/opt/asyncrl[sglang,ray]" \
    sglang==1.0.1 megatron-core==0.19.2 ray==2.61.0 torch==2.15.0 transformers==5.19.0
# It compiles against the torch above. Without this line, the learner uses torch's kernels.
RUN pip install --no-cache-dir ninja pybind11 setuptools wheel \
    && pip install --no-cache-dir --no-build-isolation "transformer-engine[pytorch]==2.21.0"
