// The gated delta rule for COLUMNS value dimensions of one head of one span.
// LANES threads keep two columns of the state in registers, while tokens pass through shared memory TOKENS at a time.

static const uint QUADS = HEAD_SIZE / 4, OWN_QUADS = QUADS / LANES, COLUMNS = THREADS / LANES * 2;

groupshared float4 queries[TOKENS][QUADS], keys[TOKENS][QUADS], values[TOKENS][COLUMNS / 4];
groupshared float2 gates[TOKENS];
groupshared uint rows[TOKENS];

void stage(Span span, uint start, uint head, uint first_column) {
    Tile tile = { 0, start, min(TOKENS, span.length - start), span };
    // A thread stays with one token, so that all its loads wait for just one look-up of the row.
    static const uint SHARERS = THREADS / TOKENS;
    uint i = thread() / SHARERS, row = tile.row(i), sharer = thread() % SHARERS;
    float2 own_gates = float2(read_strength(row, head & ~3)[head & 3], read_decay(row, head & ~3)[head & 3]);
    float4 own_queries[CEILING(QUADS, SHARERS)], own_keys[CEILING(QUADS, SHARERS)];
    UNROLLED (uint round = 0; round < CEILING(QUADS, SHARERS); round++) {
        uint column = head % KEY_HEADS * HEAD_SIZE + 4 * min(round * SHARERS + sharer, QUADS - 1);
        own_queries[round] = read_queries(row, column);
        own_keys[round] = read_keys(row, column);
    }
    [unroll] for (uint quad = sharer; quad < COLUMNS / 4; quad += SHARERS)
        values[i][quad] = read_values(row, head * HEAD_SIZE + min(first_column + 4 * quad, HEAD_SIZE - 4));
    UNROLLED (uint round = 0; round < CEILING(QUADS, SHARERS); round++)
        if (round * SHARERS + sharer < QUADS) {
            queries[i][round * SHARERS + sharer] = own_queries[round];
            keys[i][round * SHARERS + sharer] = own_keys[round];
        }
    if (sharer == 0) {
        rows[i] = row;
        gates[i] = own_gates;
    }
}

float total(float4 sums) { return lanes_sum<LANES>(sum_of(sums)); }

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
            // All products are taken with the state as it was, so that their sums cross the lanes together.
            float4 key[OWN_QUADS], sums[5] = {}, four_values = values[i][pair / 2];
            UNROLLED (uint q = 0; q < OWN_QUADS; q++) {
                key[q] = keys[i][q * LANES + member];
                float4 query = queries[i][q * LANES + member];
                sums[0] = fma(left[q], key[q], sums[0]);
                sums[1] = fma(right[q], key[q], sums[1]);
                sums[2] = fma(left[q], query, sums[2]);
                sums[3] = fma(right[q], query, sums[3]);
                sums[4] = fma(key[q], query, sums[4]);
            }
            float2 recalled = float2(total(sums[0]), total(sums[1])), answered = float2(total(sums[2]), total(sums[3]));
            float strength = gates[i].x, decay = gates[i].y;
            float2 change = strength * ((pair % 2 == 0 ? four_values.xy : four_values.zw) - decay * recalled);
            UNROLLED (uint q = 0; q < OWN_QUADS; q++) {
                left[q] = fma(key[q], float4(change.x), left[q] * decay);
                right[q] = fma(key[q], float4(change.y), right[q] * decay);
            }
            float2 result = decay * answered + total(sums[4]) * change;
            if (member == 0 && column < HEAD_SIZE)
                store_float2(args.output, (rows[i] * OUTPUT_STRIDE + head * HEAD_SIZE + column) / 2, result);
        }
    }

    if (column < HEAD_SIZE)
        UNROLLED (uint q = 0; q < OWN_QUADS; q++)
            UNROLLED (uint i = 0; i < 4; i++)
                store_float2(state, (4 * (q * LANES + member) + i) * HEAD_SIZE / 2, float2(left[q][i], right[q][i]));
}
