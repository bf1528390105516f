// Decodes each token's row of a table. This matrix holds the table's rows from FIRST on.

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID) {
    uint row = workgroup.y + args.first, index = workgroup.x * THREADS + thread();
    uint token = batch_row(row).token - FIRST;
    if (index >= GROUPS || token >= ROWS) return;
    uint64_t weights = weight_row(0, token);
    Group group = unpack(fetch(weights, index), weights, index);
    UNROLLED (uint i = 0; i < 8; i++)
        if (32 * index + 4 * i < COLUMNS)
            store_float4(args.output, row * OUTPUT_STRIDE / 4 + 8 * index + i, weight_quad(group, index, i));
}
