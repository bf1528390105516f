"""One module per wire format. Each translates to the engine's one request and from its one event stream."""
