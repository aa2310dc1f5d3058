"""The VNNI kernel with its one special instruction spelled out, for any CPU to test the rest."""

from llvmlite import ir

from stream.kernels.llvm import I8, I32
from stream.neighbours.exact.register_tile import Vnni


class EmulatedVnni(Vnni):
    @staticmethod
    def accumulate(e, sums, unsigned, signed):
        """vpdpbusd: each 32-bit lane gains the four products of its unsigned and signed bytes."""
        octets, wide = ir.VectorType(I8, 64), ir.VectorType(I32, 64)
        left = e.b.zext(e.b.bitcast(unsigned, octets), wide)
        products = e.b.mul(left, e.b.sext(e.b.bitcast(signed, octets), wide))
        for byte in range(4):
            sums = e.b.add(sums, e.pick(products, range(byte, 64, 4)))
        return sums
