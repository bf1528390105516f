// Writes logits to the host, with the largest of each PEAK_RUN of them, from which the sampler finds the best few.
// Sets `args.alarm` if any is not finite.

groupshared float tops[THREADS / 8];

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID) {
    uint row = workgroup.y + args.first, column = workgroup.x * CHUNK + 4 * thread();
    float4 values = read_input(row, min(column, (WIDTH - 1) / 4 * 4));
    if (column < WIDTH) store_float4(args.output, (row * OUTPUT_STRIDE + column) / 4, values);
    values = select(column + uint4(0, 1, 2, 3) < WIDTH, values, -3.4e38);
    if (isinf(magnitude(values))) store_uint(args.alarm, 0, 1);
    float top = lanes_max<8>(largest_of(values));
    if (thread() % 8 == 0) tops[thread() / 8] = top;
    sync();
    uint run = workgroup.x * (CHUNK / PEAK_RUN) + thread();
    if (thread() < CHUNK / PEAK_RUN && run < CEILING(WIDTH, PEAK_RUN)) {
        top = tops[thread() * PEAK_RUN / 32];
        UNROLLED (uint i = 1; i < PEAK_RUN / 32; i++) top = max(top, tops[thread() * PEAK_RUN / 32 + i]);
        store_float(args.peaks, row * CEILING(WIDTH, PEAK_RUN) + run, top);
    }
}
