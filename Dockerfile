# An image for `slurm.container`. NOT YET BUILT, and never run on a GPU. These versions resolve
# together in a dry run that leaves out SGLang's CUDA kernel packages.
#   docker build -t asyncrl .
# The base has torch's version of CUDA and no cuDNN, because a second cuDNN would displace torch's.
FROM nvidia/cuda:13.2.0-devel-ubuntu24.04

# Without the InfiniBand libraries, NCCL falls back to TCP between nodes and prints no warning.
RUN apt-get update \
    && apt-get install -y --no-install-recommends python3.12-venv python3.12-dev libnuma1 git \
        libibverbs1 ibverbs-providers librdmacm1 \
    && rm -rf /var/lib/apt/lists/*
RUN python3.12 -m venv /opt/venv
# Transformer Engine is compiled against, and loads, the cuDNN that pip installs with torch.
ENV PATH=/opt/venv/bin:$PATH \
    CUDNN_HOME=/opt/venv/lib/python3.12/site-packages/nvidia/cudnn \
    CUDNN_PATH=/opt/venv/lib/python3.12/site-packages/nvidia/cudnn \
    CPATH=/opt/venv/lib/python3.12/site-packages/nvidia/cudnn/include

COPY pyproject.toml README.md LICENSE /opt/asyncrl/
COPY asyncrl /opt/asyncrl/asyncrl
RUN pip install --no-cache-dir "/opt/asyncrl[sglang,ray,wandb,images]" \
    sglang==1.0.1 megatron-core==0.19.2 ray==2.61.0 torch==2.15.0 transformers==5.19.0
# It compiles against the torch above. Without this line, the learner uses torch's layers.
RUN pip install --no-cache-dir ninja pybind11 setuptools wheel \
    && pip install --no-cache-dir --no-build-isolation "transformer-engine[pytorch]==2.21.0"

# This needs no GPU. torch raises if another cuDNN than its own has been loaded.
RUN python -c "import ctypes, torch, transformer_engine.pytorch, megatron.core, sglang, ray, wandb; \
import asyncrl.run; ctypes.CDLL('libibverbs.so.1'); print('cuDNN', torch.backends.cudnn.version())"
