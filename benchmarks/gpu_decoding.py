"""Would the GPU's JPEG engines pay, for a set that is too large to cache?

nvImageCodec only decodes here, with no crop and no step beside it, so a loader built on it cannot be faster.
It needs `pip install "nvidia-nvimgcodec-cu13[nvjpeg]"`, or cu12 for an older driver.
"""

import argparse
import re
import tempfile
import time
from pathlib import Path

import torch
from nvidia import nvimgcodec

from benchmarks.common import TRAIN, compare, linked_data_set, run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a folder of JPEG photographs, at any depth")
    parser.add_argument("--count", type=int, default=25600, help="images in an epoch")
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    decoder = nvimgcodec.Decoder()

    with tempfile.TemporaryDirectory() as work:
        data = linked_data_set(args.images, Path(work, "data"), args.count, 10)
        files = sorted(data.glob("train/*/*"))

        def engines() -> dict[str, float]:
            started = time.perf_counter()
            for first in range(0, len(files), args.batch):
                streams = [nvimgcodec.CodeStream(file.read_bytes()) for file in files[first : first + args.batch]]
                if any(image is None for image in decoder.decode(streams)):
                    raise SystemExit("error: nvImageCodec cannot decode some of the images. Is nvJPEG installed?")
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            return {"images/s": len(files) / (time.perf_counter() - started)}

        def workers() -> dict[str, float]:
            flags = ["--dataloader_testing", "--cache", "off", "--epochs", 2, "--batch_size", args.batch]
            output = run([*TRAIN, "--data_dir", data, "--save_dir", Path(work, "run"), *flags]).output
            return {"images/s": float(re.findall(r"([\d,]+) images/s", output)[-1].replace(",", ""))}

        compare("Decoding JPEGs", {"nvImageCodec": engines, "imtrain's loader": workers}, args.repeats)


if __name__ == "__main__":
    main()
