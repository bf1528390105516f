// Evaluates an expression into memory. A workgroup takes CHUNK columns of a row.

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID) {
    uint row = workgroup.y + args.first;
    prepare(row);
    [unroll(4)] for (uint offset = 4 * thread(); offset < CHUNK; offset += 4 * THREADS) {
        uint column = workgroup.x * CHUNK + offset;
        if (column >= WIDTH) break;
        store_float4(args.output, (row * OUTPUT_STRIDE + column) / 4, read_input(row, column));
    }
}
