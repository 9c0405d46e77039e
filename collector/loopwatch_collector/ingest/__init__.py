"""From a request to stored rows: HTTP, gRPC, the reader processes and the writer."""
