"""Folding a tensor into the few sums of its fingerprint, on its own device."""

from __future__ import annotations

import hashlib
from typing import Any

from rocmlab.model.layer_trace import SUMS
from rocmlab.ops.core.lazy import torch

ROW = SUMS * 2048  # numbers that have a sign of their own. Each further row has one more for each sum
ROWS_AT_ONCE = 64
# A mask is minus infinity or its dtype's lowest number. Either counts as this, which float16 can hold.
LOWEST, HIGHEST = -6e4, 1e30


class Fingerprinter:
    """Makes fingerprints and checksums under a key, which the program's own tokens renew.

    So only someone who has the same prompt can make sense of a trace.
    """

    def __init__(self) -> None:
        self.key = b"rocmlab"
        self._signs: dict[Any, Any] = {}  # by device

    def renew_key(self, tokens: list[Any]) -> None:
        """Make all later fingerprints depend on these tokens."""
        self.key = hashlib.sha256(self.key + repr(tokens).encode()).digest()
        self._signs.clear()

    def _signs_on(self, device: Any) -> Any:
        """Return ROW signs. They come from a hash, since torch's generators are the program's."""
        if device not in self._signs:
            noise = torch.frombuffer(bytearray(hashlib.shake_128(self.key).digest(ROW)), dtype=torch.uint8)
            self._signs[device] = ((noise & 1).to(torch.float32) * 2 - 1).to(device)
        return self._signs[device]

    def sums_of(self, tensor: Any) -> Any:
        """Return a tensor's fingerprint, without waiting for its device. Its layout does not matter."""
        tensor = tensor.detach()
        if tensor.is_complex():
            tensor = torch.view_as_real(tensor.resolve_conj())
        flat, signs = tensor.reshape(-1), self._signs_on(tensor.device)
        if (size := flat.numel()) <= ROW:
            numbers = _padded(flat, size + -size % SUMS)
            return numbers.mul_(signs[: numbers.numel()]).view(-1, SUMS).sum(0)
        total = 0
        for at, piece in enumerate(flat.split(ROW * ROWS_AT_ONCE)):
            rows = _padded(piece, piece.numel() + -piece.numel() % ROW).view(-1, ROW).mul_(signs)
            row_signs = signs.view(-1, ROWS_AT_ONCE, SUMS)[at % (ROW // SUMS // ROWS_AT_ONCE), : len(rows)]
            total = total + rows.view(len(rows), -1, SUMS).sum(1).mul_(row_signs).sum(0)
        return total


def _padded(flat: Any, size: int) -> Any:
    """Return a finite copy with zeros at its end: in float32, or for whole numbers in float64."""
    is_floating = flat.is_floating_point()
    numbers = flat.new_zeros(size, dtype=torch.float32 if is_floating else torch.float64)
    numbers[: flat.numel()] = flat
    return numbers.clamp_(LOWEST, HIGHEST).nan_to_num_(0.0) if is_floating else numbers


def checksum(key: bytes, values: object) -> int:
    """Return 32 bits that depend on some plain values, and that cannot be worked out without the key."""
    return int.from_bytes(hashlib.blake2s(repr(values).encode(), key=key, digest_size=4).digest(), "big")
