"""The model file, as plain records and bare arrays. Nothing here knows a layer or a tensor."""
