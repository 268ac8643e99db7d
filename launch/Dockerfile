# An image whose command is `gatework`. Build it from the root of a clone:
#
#   docker build --file=launch/Dockerfile --build-arg=ACCELERATOR=tpu --tag=IMAGE .
#
# ACCELERATOR is cpu, cuda or tpu. JAX's wheels bring CUDA and libtpu; a host needs only its driver.
FROM python:3.12-slim
ARG ACCELERATOR=cpu

# GKE mounts NVIDIA's driver under /usr/local/nvidia, and leaves it to the image to look there.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1
WORKDIR /opt/gatework

# The dependencies have a layer of their own, so that a changed config does not fetch them again.
COPY pyproject.toml .
RUN python -c 'import sys, tomllib; \
project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
extras = {"cpu": [], **project["optional-dependencies"]}; \
sys.argv[1] in ("cpu", "cuda", "tpu") or sys.exit("ACCELERATOR must be cpu, cuda or tpu."); \
print(*project["dependencies"], *extras[sys.argv[1]], sep="\n")' "$ACCELERATOR" > requirements.txt \
    && python -m pip install --requirement=requirements.txt

COPY . .
RUN python -m pip install --no-deps .

WORKDIR /job
ENTRYPOINT ["gatework"]
