"""Programs, shapes and free sizes as plain data. Nothing here knows what a tensor is."""
