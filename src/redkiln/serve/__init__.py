"""A detector for Frigate, behind its ZMQ protocol."""
