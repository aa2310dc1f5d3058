"""Decoding and scaling JPEGs on a GPU, with nvJPEG.

nvJPEG writes into memory that torch has just handed out on the current stream, without waiting for
the work that is queued there (pytorch/vision 9606). So decoding has streams of its own. One thread
holds a stream at a time, and the stream is idle whenever the decoder is called. The pixels return
to the host before the stream is given up, so no other stream ever touches that memory.
"""

import io
import queue
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module

import torch
from PIL import Image
from torch import Tensor

from extract.images import MAX_SCALED_PIXELS, Preprocessing, Unreadable, opened, orientation
from stream.errors import InputError

# TorchCodec replaces torchvision's decoder, which is deprecated. Both have the same call.
_LIBRARIES = ("torchcodec.decoders", "torchvision.io")
_END_MARK = b"\xff\xd9"
_STREAMS = 4
_PIXELS_AT_ONCE = 2**26


def _working_decoder(device: str) -> tuple[str, Callable[..., list[Tensor]]]:
    """A library may be absent, or built without CUDA, so each is tried on a small image."""
    Image.new("RGB", (64, 64)).save(file := io.BytesIO(), "JPEG")
    warnings.filterwarnings("ignore", "The image decoding and encoding", DeprecationWarning)
    for library in _LIBRARIES:
        with suppress(ImportError, AttributeError, OSError, RuntimeError):
            decode = import_module(library).decode_jpeg
            decode([_as_tensor(file.getvalue())], mode="RGB", device=device)
            return library.partition(".")[0], decode
    raise InputError(
        f"Neither torchcodec nor torchvision can decode a JPEG on {device}. Install a CUDA build "
        "of torchcodec 0.16 or later, or start again with --decode draft --replace."
    )


def _as_tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


class JpegDecoder:
    """Several threads may call it at once. On the CPU, which tests use, it has no streams."""

    def __init__(self, device: str, preprocessing: Preprocessing) -> None:
        self._device, self._preprocessing = device, preprocessing
        self._streams: queue.SimpleQueue[torch.cuda.Stream] = queue.SimpleQueue()
        if device != "cpu":
            for _ in range(_STREAMS):  # torch lends each priority from a pool of its own.
                self._streams.put(torch.cuda.Stream(device, priority=-1))
        with self._idle_stream():
            self.library, self._decode = _working_decoder(device)

    def __call__(self, contents: Sequence[bytes]) -> list[Tensor | None]:
        """-> (height, width, 3) uint8 on the host; None for all but plain, upright, whole JPEGs."""
        groups: list[list[int]] = []
        room = 0
        for number, content in enumerate(contents):
            if pixels := self._pixel_count(content):
                if pixels > room:
                    groups.append([])
                    room = _PIXELS_AT_ONCE
                groups[-1].append(number)
                room -= pixels
        found: dict[int, Tensor | None] = {}
        for group in groups:
            found.update(zip(group, self._decoded([contents[n] for n in group]), strict=True))
        return [found.get(number) for number in range(len(contents))]

    @contextmanager
    def _idle_stream(self) -> Iterator[None]:
        if self._device == "cpu":
            yield
            return
        stream = self._streams.get()
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(stream):
                stream.synchronize()  # A call that failed may have left work behind.
                yield
        finally:
            self._streams.put(stream)

    def _pixel_count(self, content: bytes) -> int:
        """0 for a file that is left to Pillow."""
        try:
            image = opened(content)
        except Unreadable:
            return 0
        height, width = self._preprocessing.scaled(image.height, image.width)
        plain = image.format == "JPEG" and image.mode in ("L", "RGB") and orientation(image) == 1
        wanted = self._preprocessing
        covers = height >= wanted.size[0] and width >= wanted.size[1]
        scalable = covers and wanted.interpolation in ("bilinear", "bicubic")
        if (
            plain
            and scalable
            and content.endswith(_END_MARK)
            and height * width <= MAX_SCALED_PIXELS
        ):
            return image.height * image.width
        return 0

    def _decoded(self, contents: list[bytes]) -> list[Tensor | None]:
        """One call for many images is several times as fast, but one bad image fails it."""
        encoded = [_as_tensor(content) for content in contents]
        with suppress(RuntimeError), self._idle_stream():
            images = self._decode(encoded, mode="RGB", device=self._device)
            return list(torch.stack([self._fitted(image) for image in images]).cpu())
        if len(contents) == 1:  # Pillow reads more kinds of JPEG, and names the fault in others.
            return [None]
        half = len(contents) // 2
        return self._decoded(contents[:half]) + self._decoded(contents[half:])

    def _fitted(self, image: Tensor) -> Tensor:
        """(3, any, any) uint8 -> (height, width, 3) uint8."""
        wanted = self._preprocessing
        scaled = wanted.scaled(*image.shape[1:])
        resized: Tensor = torch.nn.functional.interpolate(
            image[None].float(), scaled, mode=wanted.interpolation, antialias=True
        )
        (top, left), (height, width) = wanted.corner(scaled), wanted.size
        kept = resized[0, :, top : top + height, left : left + width]
        return kept.round().clamp(0, 255).to(torch.uint8).permute(1, 2, 0)
