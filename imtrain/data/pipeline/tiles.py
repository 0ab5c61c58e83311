"""Tiled JPEGs, which a pack's training records are.

Such a JPEG has a restart marker after every tile. Each tile is then coded on its own, so the tiles under a crop can be
joined into a smaller JPEG, and the rest of the image is never decoded.
"""

import io
import struct

import numpy as np

from imtrain.data.pipeline.decode import Box, Unreadable, decode_jpeg, jpeg_layout
from imtrain.data.pipeline.jpeg_damage import END_OF_IMAGE
from imtrain.data.pipeline.pixels import to_pillow
from imtrain.system.arithmetic import divide_up

TILE_HEIGHT, TILE_WIDTH = 16, 32  # Two of 4:2:0's coding units, side by side.
TILED_MAGIC = b"IMTL"
TILED_HEADER = struct.Struct("<4sHHHH")  # Magic, height, width, and the offsets of the frame header and the scan.
MAX_SIDE = 8192
MARKER_CYCLE = np.resize(np.arange(0xD0, 0xD8, dtype=np.uint8), MAX_SIDE**2 // (TILE_HEIGHT * TILE_WIDTH))


def encode_tiled(pixels: np.ndarray, quality: int) -> bytes:
    height, width = pixels.shape[:2]
    padded = np.pad(pixels, ((0, 0), (0, -width % TILE_WIDTH), (0, 0)), "edge")  # So that rows end with a tile.
    output = io.BytesIO()
    to_pillow(padded).save(output, "JPEG", quality=quality, subsampling="4:2:0", optimize=True, restart_marker_blocks=2)
    jpeg = output.getvalue()
    layout = jpeg_layout(jpeg)
    assert layout is not None
    return TILED_HEADER.pack(TILED_MAGIC, height, width, *layout) + jpeg


class TiledPicture:
    decodes_reduced = True

    def __init__(self, record: bytes) -> None:
        _, self.height, self.width, self.frame, self.scan = TILED_HEADER.unpack_from(record)
        self.jpeg = memoryview(record)[TILED_HEADER.size :]
        # In coded data, 0xFF is followed by zero unless it starts a marker. Finding them saves storing a table.
        coded = np.frombuffer(self.jpeg, np.uint8, offset=self.scan)
        after_ff = np.flatnonzero(coded[:-1] == 0xFF) + 1
        ends = after_ff[coded[after_ff] != 0] + (self.scan + 1)
        grid = divide_up(self.height, TILE_HEIGHT), divide_up(self.width, TILE_WIDTH)
        self.starts, self.ends = np.concatenate(([self.scan], ends[:-1])).reshape(grid), ends.reshape(grid)

    def region(self, box: Box, shrink: int = 1) -> np.ndarray:
        top, left = box.top // TILE_HEIGHT, box.left // TILE_WIDTH
        bottom, right = divide_up(box.top + box.height, TILE_HEIGHT), divide_up(box.left + box.width, TILE_WIDTH)
        starts, ends = self.starts[top:bottom, left:right], self.ends[top:bottom, left:right]
        rows = [self.jpeg[start:end] for start, end in zip(starts[:, 0].tolist(), ends[:, -1].tolist(), strict=True)]
        joined = bytearray().join([self.jpeg[: self.scan], *rows])
        # The decoder wants the restart markers in their cycle, and an end-of-image marker last.
        np.frombuffer(joined, np.uint8)[(ends - starts).cumsum() + (self.scan - 1)] = MARKER_CYCLE[: ends.size]
        joined[-2:] = END_OF_IMAGE
        inner = box._replace(top=box.top % TILE_HEIGHT, left=box.left % TILE_WIDTH)
        size = (bottom - top) * TILE_HEIGHT, (right - left) * TILE_WIDTH
        # Interpolated chroma would need the neighbouring tiles.
        return inner.cut(decode_jpeg(joined, self.frame, *size, shrink, fast_chroma=True), shrink)


def open_tiled(record: bytes) -> TiledPicture:
    try:
        return TiledPicture(record)
    except (ValueError, struct.error) as error:
        raise Unreadable("its record in the pack is damaged") from error
