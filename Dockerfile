# Any Debian-based image with Python 3.15 as `python3`, its venv module and its headers will do.
ARG BASE=python:3.15-slim

FROM ${BASE} AS build
# clevercsv has no wheel for Python 3.15. The compiler stays in this stage.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev
RUN python3 -m venv /opt/tmdiag
WORKDIR /src
# The dependencies get a layer of their own, which a change to the code doesn't rebuild.
COPY pyproject.toml constraints.txt ./
RUN python3 -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' > requirements.txt \
 && /opt/tmdiag/bin/pip install --no-cache-dir --constraint constraints.txt --requirement requirements.txt
COPY README.md ./
COPY service service
COPY tmdiag tmdiag
RUN /opt/tmdiag/bin/pip install --no-cache-dir --no-deps .

FROM ${BASE}
RUN useradd --uid 10001 --create-home tmdiag \
 && install --directory --owner tmdiag --group tmdiag --mode 700 /data /cluster \
 && install --directory --owner tmdiag --group tmdiag --mode 755 /kernels
COPY --from=build /opt/tmdiag /opt/tmdiag
ENV PATH=/opt/tmdiag/bin:$PATH \
    NUMBA_CACHE_DIR=/kernels \
    TMDIAG_DATA_DIR=/data \
    TMDIAG_HOST=0.0.0.0
USER 10001
WORKDIR /home/tmdiag
# Kernels are compiled for the CPU that builds the image. Another CPU compiles its own, once.
RUN python -c 'from tmdiag.diagnosis import pipeline; pipeline.warm_up()'

VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=10s --start-period=120s CMD ["tmdiag", "ready"]
CMD ["tmdiag", "serve"]
