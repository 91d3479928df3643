# MinIO's makers have withdrawn their images, so this takes conda-forge's build, as the tests do.
ARG CONDA_IMAGE=mambaorg/micromamba:2.3.3

FROM ${CONDA_IMAGE}
RUN micromamba install --yes --name base --override-channels --channel conda-forge \
  minio-server=2025.01.20.14.49.07 curl && micromamba clean --all --yes
ENV PATH=/opt/conda/bin:$PATH
ENTRYPOINT ["minio"]
