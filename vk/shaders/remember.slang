// Writes a token's keys (or with VALUES its values) into its page. A workgroup takes CHUNK columns of a row.

void store_half(uint64_t plane, uint index, float value) {
    ((uint16_t*)plane)[index] = uint16_t(pack_halves(float2(clamp(value, -LARGEST_HALF, LARGEST_HALF), 0)));
}

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID) {
    uint row = workgroup.y + args.first;
    Row token = batch_row(row);
    uint64_t planes = VALUES ? value_plane(token.span, token.position, 0) : key_plane(token.span, token.position, 0);
    prepare(row);
    [unroll(4)] for (uint offset = 4 * thread(); offset < CHUNK; offset += 4 * THREADS) {
        uint column = workgroup.x * CHUNK + offset, dimension = column % HEAD_SIZE;
        if (column >= WIDTH) break;
        uint64_t plane = planes + column / HEAD_SIZE * 2 * PLANE_BYTES;
        uint index = VALUES ? value_index(token.position, dimension) : key_index(token.position, dimension);
        uint stride = VALUES ? 1 : KEY_LANES;
        float4 values = read_input(row, column);
#if QUANTISED
        float scale;
        int4 codes = quantise(values, scale);
        UNROLLED (uint i = 0; i < 4; i++) ((int8_t*)plane)[index + i * stride] = int8_t(codes[i]);
        if (dimension % 32 == 0) store_half(plane, scale_index(token.position, dimension), scale);
#else
        UNROLLED (uint i = 0; i < 4; i++) store_half(plane, index + i * stride, values[i]);
#endif
    }
}
