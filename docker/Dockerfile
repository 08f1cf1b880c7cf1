# The full image has the compiler that a dependency with no wheel would need.
FROM python:3.11 AS build
RUN python -m venv /opt/stocktake
WORKDIR /src
COPY . .
RUN /opt/stocktake/bin/pip install --no-cache-dir -c requirements.lock . \
    # The embedded ClickHouse is half the size, and only the local stack uses it.
    && /opt/stocktake/bin/pip uninstall --yes chdb-core

FROM python:3.11-slim
RUN useradd --uid 10001 --user-group --create-home --home-dir /var/lib/stocktake stocktake
COPY --from=build /opt/stocktake /opt/stocktake
ENV PATH=/opt/stocktake/bin:$PATH STOCKTAKE_HOME=/var/lib/stocktake PYTHONUNBUFFERED=1
USER stocktake
WORKDIR /var/lib/stocktake
ENTRYPOINT ["stocktake"]
CMD ["--help"]
