// The gated delta rule for COLUMNS value dimensions of one head of one span.
// LANES threads keep two columns of the state in registers, while tokens pass through shared memory TOKENS at a time.

static const uint QUADS = HEAD_SIZE / 4, OWN_QUADS = QUADS / LANES, COLUMNS = THREADS / LANES * 2;

groupshared float4 queries[TOKENS][QUADS], keys[TOKENS][QUADS], values[TOKENS][COLUMNS / 4];
groupshared float2 gates[TOKENS];
groupshared uint rows[TOKENS];

void stage(Span span, uint start, uint head, uint first_column) {
    Tile tile = { 0, start, min(TOKENS, span.length - start), span };
    UNROLLED (uint round = 0; round < CEILING(TOKENS * QUADS, THREADS); round++) {
        uint job = round * THREADS + thread(), i = job / QUADS, quad = job % QUADS;
        if (TOKENS * QUADS % THREADS == 0 || i < TOKENS) {
            queries[i][quad] = read_queries(tile.row(i), head % KEY_HEADS * HEAD_SIZE + 4 * quad);
            keys[i][quad] = read_keys(tile.row(i), head % KEY_HEADS * HEAD_SIZE + 4 * quad);
        }
    }
    for (uint job = thread(); job < TOKENS * COLUMNS / 4; job += THREADS) {
        uint i = job / (COLUMNS / 4), quad = job % (COLUMNS / 4);
        values[i][quad] = read_values(tile.row(i), head * HEAD_SIZE + min(first_column + 4 * quad, HEAD_SIZE - 4));
    }
    // The last threads have the least of the work above.
    uint i = THREADS - 1 - thread();
    if (i < TOKENS) {
        uint row = tile.row(i);
        rows[i] = row;
        gates[i] = float2(read_strength(row, head & ~3)[head & 3], read_decay(row, head & ~3)[head & 3]);
    }
}

float2 pair_sum(float4 left, float4 right) {
    return float2(lanes_sum<LANES>(sum_of(left)), lanes_sum<LANES>(sum_of(right)));
}

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID) {
    static const uint BLOCKS = CEILING(HEAD_SIZE, COLUMNS);
    Span span = batch_span(workgroup.y + args.first);
    uint head = workgroup.x / BLOCKS, first_column = workgroup.x % BLOCKS * COLUMNS;
    uint member = thread() % LANES, pair = thread() / LANES, column = first_column + 2 * pair;
    uint64_t state = span.slot + args.layer + 4 * (head * HEAD_SIZE * HEAD_SIZE + min(column, HEAD_SIZE - 2));

    float4 left[OWN_QUADS], right[OWN_QUADS];
    UNROLLED (uint q = 0; q < OWN_QUADS; q++)
        UNROLLED (uint i = 0; i < 4; i++) {
            uint2 stored = load_uint2(state, (4 * (q * LANES + member) + i) * HEAD_SIZE / 2);
            left[q][i] = span.start == 0 ? 0 : asfloat(stored.x);
            right[q][i] = span.start == 0 ? 0 : asfloat(stored.y);
        }
    prepare(0);

    [loop] for (uint start = 0; start < span.length; start += TOKENS) {
        sync();
        stage(span, start, head, first_column);
        sync();
        [unroll(2)] for (uint i = 0; i < min(TOKENS, span.length - start); i++) {
            float4 key[OWN_QUADS], left_sum = 0, right_sum = 0, four_values = values[i][pair / 2];
            UNROLLED (uint q = 0; q < OWN_QUADS; q++) {
                key[q] = keys[i][q * LANES + member];
                left_sum += left[q] * key[q];
                right_sum += right[q] * key[q];
            }
            float strength = gates[i].x, decay = gates[i].y;
            float2 value = pair % 2 == 0 ? four_values.xy : four_values.zw;
            float2 change = strength * (value - decay * pair_sum(left_sum, right_sum));
            left_sum = right_sum = 0;
            UNROLLED (uint q = 0; q < OWN_QUADS; q++) {
                float4 query = queries[i][q * LANES + member];
                left[q] = left[q] * decay + key[q] * change.x;
                right[q] = right[q] * decay + key[q] * change.y;
                left_sum += left[q] * query;
                right_sum += right[q] * query;
            }
            float2 result = pair_sum(left_sum, right_sum);
            if (member == 0 && column < HEAD_SIZE)
                store_float2(args.output, (rows[i] * OUTPUT_STRIDE + head * HEAD_SIZE + column) / 2, result);
        }
    }

    if (column < HEAD_SIZE)
        UNROLLED (uint q = 0; q < OWN_QUADS; q++)
            UNROLLED (uint i = 0; i < 4; i++)
                store_float2(state, (4 * (q * LANES + member) + i) * HEAD_SIZE / 2, float2(left[q][i], right[q][i]));
}
