"""The HTTP/1.1 listener, on uvicorn."""
