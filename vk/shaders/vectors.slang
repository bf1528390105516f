// How a matrix product's input is held: vectors of COLUMNS values, padded with zeros, in VECTOR_PARTS of 16 bytes.
//
// FLOATS: eight planes; plane i has values 4i to 4i + 3 of each group of 32.
// BYTES:  two planes of int8, and one with each group's scale and the sums of its two halves.
// HALVES: float16 in the order 0 2 1 3, in which weights unpack fastest, and last a scale that keeps them in range.

#define FLOATS 0
#define BYTES 1
#define HALVES 2

static const uint PADDED_GROUPS = PADDED_COLUMNS / 32;

#if ENCODING == BYTES
int dot_bytes(uint a, uint b) {
    return spirv_asm {
        OpCapability DotProduct;
        OpCapability DotProductInput4x8BitPacked;
        result:$$int = OpSDot $a $b 0
    };
}

int dot_bytes(uint4 a, uint4 b, int sum) {
    return sum + dot_bytes(a.x, b.x) + dot_bytes(a.y, b.y) + dot_bytes(a.z, b.z) + dot_bytes(a.w, b.w);
}
#endif
