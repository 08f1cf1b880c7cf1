"""The mutual TLS gateway and its clients. Nothing is imported here, so that endpoints load no broker code."""
