"""The eight kinds, their limits and identity, and the decoding of records. No I/O."""
