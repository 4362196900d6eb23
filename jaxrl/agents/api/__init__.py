"""The JSON of the APIs that the endpoint speaks. Each turns its body into a `ChatRequest`."""
