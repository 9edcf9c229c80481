"""What layers are built on: their base class, fields, calls, precision and tracing."""
