# MinIO's makers have withdrawn their images, so this takes conda-forge's build, as the tests do.
ARG CONDA_IMAGE=mambaorg/micromamba:2

FROM ${CONDA_IMAGE}
RUN micromamba install --yes --name base --override-channels --channel conda-forge \
  minio-server curl && micromamba clean --all --yes
ENV PATH=/opt/conda/bin:$PATH
ENTRYPOINT ["minio"]
