"""The HTTP transport: it decodes a request, calls the core and encodes the answer."""
