"""The lowering of tiles, which runs as tracing ends. No other pass sees a tile.

`spreading` gives each unit its part of the tiles that several units hold, and `looping` turns one
unit's tiles into vectors.
"""
