"""One mechanism a file, each wrapping a Service. `gateway.stack` gives their order."""
