"""What the device does to a whole batch of pixels: normalise it and, in training, erase and mix."""

import torch
from PIL import Image
from torch import Tensor

from imtrain.data.pipeline.mixing import Mix, partner_shares, partners
from imtrain.data.pipeline.preprocessing import Preprocessing
from imtrain.system.arithmetic import divide_up

SHEET_COLUMNS = 8


class Normaliser:
    """uint8 batches to the model's input, in channels_last."""

    def __init__(self, preprocessing: Preprocessing, device: torch.device, erases: bool = False) -> None:
        mean = torch.tensor(preprocessing.mean, device=device)
        std = torch.tensor(preprocessing.std, device=device)
        self.scale, self.shift = 1 / (255 * std), -mean / std
        self.erases = erases
        self.training_kernel = _normalise

    def compile(self) -> None:
        """Make one pass of the training batches' steps. Evaluation stays as it is, since its batches vary in size."""
        self.training_kernel = torch.compile(_normalise, dynamic=False)

    def plain(self, pixels: Tensor) -> Tensor:
        return _normalise(pixels, self.scale, self.shift, None, None)

    def augmented(self, pixels: Tensor, boxes: Tensor, mix: Mix | None) -> Tensor:
        # As a tensor, so that each new mix is not a new program to compile.
        shares = None if mix is None else partner_shares(mix, pixels)
        return self.training_kernel(pixels, self.scale, self.shift, boxes if self.erases else None, shares)

    def contact_sheet(self, images: Tensor) -> Image.Image:
        """The first of the normalised images as one picture."""
        shown = images[: SHEET_COLUMNS**2].permute(0, 2, 3, 1)
        tiles = ((shown - self.shift) / self.scale).round().clamp(0, 255).byte().cpu().numpy()
        height, width = tiles.shape[1] + 2, tiles.shape[2] + 2
        columns, rows = min(SHEET_COLUMNS, len(tiles)), divide_up(len(tiles), SHEET_COLUMNS)
        sheet = Image.new("RGB", (columns * width, rows * height), "white")
        for number, tile in enumerate(tiles):
            row, column = divmod(number, SHEET_COLUMNS)
            sheet.paste(Image.fromarray(tile), (column * width + 1, row * height + 1))
        return sheet


def _normalise(pixels: Tensor, scale: Tensor, shift: Tensor, boxes: Tensor | None, shares: Tensor | None) -> Tensor:
    images = pixels[..., :3].float().mul_(scale).add_(shift)
    if boxes is not None:
        rows, columns = (torch.arange(side, device=pixels.device) for side in pixels.shape[1:3])
        top, left, height, width = boxes[:, :, None].unbind(1)
        in_rows, in_columns = (rows >= top) & (rows < top + height), (columns >= left) & (columns < left + width)
        images.masked_fill_(in_rows[:, :, None, None] & in_columns[:, None, :, None], 0)  # The mean colour.
    if shares is not None:
        images.lerp_(partners(images), shares)
    return images.permute(0, 3, 1, 2)
