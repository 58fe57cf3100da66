"""One mechanism a file, each wrapping a Service. `gateway.stack.order` gives their order."""
