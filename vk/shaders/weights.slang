// Follows a format's decoder. A matrix has ROWS rows of COLUMNS values, ROW_BYTES apart.

static const uint GROUPS = CEILING(COLUMNS, 32);

// Rows past the end read as the last one.
uint64_t weight_row(uint expert, uint row) {
    return args.weights + uint64_t(expert * ROWS + min(row, ROWS - 1)) * ROW_BYTES;
}

// Values 4i to 4i + 3 of group number `index`.
float4 weight_quad(Group group, uint index, uint i) {
#if CODED
    uint run = i * RUNS / 8;
    float4 codes = ZERO_POINT ? unpack_bytes(group.codes[i]) - ZERO_POINT : unpack_bytes(group.codes[i]);
    return fma(codes, float4(group.scales[run]), float4(-group.minimums[run]));
#elif COLUMNS % 32
    return select(32 * index + 4 * i + uint4(0, 1, 2, 3) < COLUMNS, group.values[i], 0.0);
#else
    return group.values[i];
#endif
}
