FROM python:3.13-slim AS build
COPY . /source
RUN python -m venv /opt/loopwatch \
    && /opt/loopwatch/bin/pip install --no-cache-dir --constraint /source/constraints.txt '/source[server]'

FROM python:3.13-slim
RUN useradd --uid 10001 --create-home loopwatch && install -d -o loopwatch -m 700 /data
COPY --from=build /opt/loopwatch /opt/loopwatch
ENV PATH=/opt/loopwatch/bin:$PATH LOOPWATCH_HOST=0.0.0.0 LOOPWATCH_DATA=/data
USER 10001
WORKDIR /home/loopwatch
EXPOSE 4317 4318
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s \
    CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:4318/healthz', timeout=4)"]
ENTRYPOINT ["loopwatch"]
CMD ["serve"]
