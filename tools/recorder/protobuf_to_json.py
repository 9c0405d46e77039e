"""Turns OTLP protobuf on stdin into OTLP/JSON. Runs in a stack's environment, which has the message types.

python protobuf_to_json.py traces|logs
"""

import base64
import json
import sys
from typing import Any

from google.protobuf.json_format import MessageToJson
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

REQUEST_TYPES = {"traces": ExportTraceServiceRequest, "logs": ExportLogsServiceRequest}
ID_FIELDS = ("traceId", "spanId", "parentSpanId")


def with_hex_ids(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: base64.b64decode(value).hex() if key in ID_FIELDS else value for key, value in fields.items()}


if __name__ == "__main__":
    request = REQUEST_TYPES[sys.argv[1]].FromString(sys.stdin.buffer.read())
    json.dump(json.loads(MessageToJson(request, use_integers_for_enums=True), object_hook=with_hex_ids), sys.stdout)
