"""python -m bench.bare_route PORT: the floor of the live load. It decodes each request, and does nothing else."""

import sys

import uvicorn
from fastapi import FastAPI, Request, Response
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

app = FastAPI()


@app.post("/v1/traces")
async def decode(request: Request) -> Response:
    for group in ExportTraceServiceRequest.FromString(await request.body()).resource_spans:
        for scoped in group.scope_spans:
            for span in scoped.spans:
                _ = {attribute.key: attribute.value.string_value for attribute in span.attributes}
    return Response()


if __name__ == "__main__":
    uvicorn.run(app, port=int(sys.argv[1]), log_level="error")
