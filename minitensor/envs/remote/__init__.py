"""An environment in another process or on another machine. docs/remote.md has the protocol."""
