"""ASGI middleware: access control, tracing and response backpressure."""
