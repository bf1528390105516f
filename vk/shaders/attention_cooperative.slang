// Attention on the matrix units: one head of TOKENS tokens, M to a subgroup, and VALUE_SIZE of its dimensions.
// A page passes through shared memory in chunks of CHUNK dimensions, first its keys and then its values.
//
// Which thread holds which element of a matrix is the driver's secret, so anything along a row goes through
// shared memory. To make that rare, a row's reference score moves only when a score exceeds it by SLACK.

static const uint TOKENS = SUBGROUPS * M;
static const uint KEY_CHUNKS = HEAD_SIZE / CHUNK, VALUE_CHUNKS = VALUE_SIZE / CHUNK;
static const uint LINE = PAGE_TOKENS / 8 + 1, ROUNDS = CEILING(CHUNK * PAGE_TOKENS / 8, THREADS);
static const float SLACK = 8;  // in powers of two

groupshared uint4 chunk[PAGE_TOKENS * LINE];
groupshared uint4 scratch[SUBGROUPS * M * LINE];

uint own_line(uint row) { return (subgroup() * M + row) * LINE; }

Sum load_scratch() {
    sync_subgroup();
    Sum result = Sum.Load<BY_ROWS>(scratch, own_line(0), LINE);
    sync_subgroup();
    return result;
}

void fill_line(uint row, float first, float step) {
    UNROLLED (uint quad = 0; quad < N / 4; quad++)
        scratch[own_line(row) + quad] = asuint(first + step * (4 * quad + float4(0, 1, 2, 3)));
}

// Every element becomes its row's maximum or sum.
Sum along_rows<bool MAXIMUM>(Sum matrix) {
    matrix.Store<BY_ROWS>(scratch, own_line(0), LINE);
    sync_subgroup();
    for (uint row = lane(); row < M; row += SUBGROUP) {
        float4 all = asfloat(scratch[own_line(row)]);
        UNROLLED (uint quad = 1; quad < N / 4; quad++) {
            float4 next = asfloat(scratch[own_line(row) + quad]);
            all = MAXIMUM ? max(all, next) : all + next;
        }
        fill_line(row, MAXIMUM ? largest_of(all) : sum_of(all), 0);
    }
    return load_scratch();
}

uint4 pack_eight(float4 low, float4 high) {
    return uint4(pack_halves(low.xy), pack_halves(low.zw), pack_halves(high.xy), pack_halves(high.zw));
}

// Keys are staged as (dimension, position) and values as (position, dimension), in parts of eight.
struct Loader {
    uint span, head, first_dimension, first, stop;
    uint4 parts[ROUNDS];

    [mutating] void load(uint start, uint number) {
        uint64_t plane = key_plane(span, start, head);
        UNROLLED (uint round = 0; round < ROUNDS; round++) {
            uint job = min(round * THREADS + thread(), CHUNK * 8 - 1);
            if (number < KEY_CHUNKS) {
                uint position = job / (2 * CHUNK) * KEY_LANES + job % 2 * 8;
                uint dimension = number * CHUNK + job / 2 % CHUNK;
                parts[round] = QUANTISED
                    ? pack_eight(key_quad(plane, position, dimension), key_quad(plane, position + 4, dimension))
                    : load_uint4(plane, key_index(position, dimension) / 8);
            } else {
                // Positions outside the span hold anything, even NaN, so the nearest ones inside take their place.
                uint position = clamp(start + job / (CHUNK / 8), first, stop - 1);
                uint dimension = first_dimension + (number - KEY_CHUNKS) * CHUNK + job % (CHUNK / 8) * 8;
                uint64_t values = plane + PLANE_BYTES;
                parts[round] = QUANTISED
                    ? pack_eight(value_quad(values, position, dimension), value_quad(values, position, dimension + 4))
                    : load_uint4(values, value_index(position, dimension) / 8);
            }
        }
    }

    // Stages chunk `number` of the page at `start`, and begins to load the next.
    [mutating] void advance(uint start, uint number) {
        sync();
        UNROLLED (uint round = 0; round < ROUNDS; round++) {
            uint job = round * THREADS + thread(), dimension = job / 2 % CHUNK;
            uint line = dimension & ~3 | (dimension & 1) << 1 | (dimension & 2) >> 1;  // the queries' order
            uint place = number < KEY_CHUNKS
                ? line * LINE + job / (2 * CHUNK) * 2 + job % 2
                : job / (CHUNK / 8) * LINE + job % (CHUNK / 8);
            if (job < CHUNK * 8) chunk[place] = parts[round];
        }
        sync();
        if (number + 1 < KEY_CHUNKS + VALUE_CHUNKS) load(start, number + 1);
        else if (start + PAGE_TOKENS < stop) load(start + PAGE_TOKENS, 0);
    }
};

struct Softmax {
    Sum factors;  // from a product to a score in powers of two
    Sum ages;  // the row's position less the column
    Sum references, totals;
    Sum sums[VALUE_SIZE / N];

    // Turns a page's products into weights, in `scratch`.
    [mutating] void weigh(Sum scores[PAGE_TOKENS / N], uint start, bool masked) {
        UNROLLED (uint c = 0; c < PAGE_TOKENS / N; c++)
            EACH_ELEMENT(e) scores[c][e] = scores[c][e] * factors[e];
        if (masked)
            UNROLLED (uint c = 0; c < PAGE_TOKENS / N; c++)
                EACH_ELEMENT(e) {
                    float age = ages[e] - (start + c * N);
                    if (age < 0 || WINDOW && age >= WINDOW) scores[c][e] = 2 * NO_SCORE;
                }
        Sum tops = references;
        bool outgrown = false;
        EACH_ELEMENT(e) {
            UNROLLED (uint c = 0; c < PAGE_TOKENS / N; c++) tops[e] = max(tops[e], scores[c][e]);
            outgrown |= tops[e] > references[e] + SLACK;
        }
        if (WaveActiveAnyTrue(outgrown)) {
            tops = along_rows<true>(tops);
            EACH_ELEMENT(e) {
                // A row that has not outgrown its reference keeps it, so that its neighbours change none of its bits.
                if (tops[e] <= references[e] + SLACK) tops[e] = references[e];
                float fading = exp2(references[e] - tops[e]);
                totals[e] = totals[e] * fading;
                UNROLLED (uint d = 0; d < VALUE_SIZE / N; d++) sums[d][e] = sums[d][e] * fading;
            }
            references = tops;
        }
        UNROLLED (uint c = 0; c < PAGE_TOKENS / N; c++) {
            EACH_ELEMENT(e) {
                scores[c][e] = exp2(scores[c][e] - references[e]);
                totals[e] = totals[e] + scores[c][e];
            }
            NarrowSum(scores[c]).Store<BY_ROWS>(scratch, own_line(0) + c * N / 8, LINE);
        }
    }
};

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID) {
    // Later tiles see more positions, so they start first.
    uint tiles = min(args.rows, args.spans + (args.rows - 1) / TOKENS);
    Tile tile = find_tile(tiles - 1 - workgroup.y - args.first, TOKENS, OUTPUTS_ONLY);
    if (tile.count == 0) return;
    uint head = workgroup.x / (HEAD_SIZE / VALUE_SIZE), own = subgroup() * M;
    Loader loader;
    loader.span = tile.index;
    loader.head = head / (ALL_HEADS / STORED_HEADS);
    loader.first_dimension = workgroup.x % (HEAD_SIZE / VALUE_SIZE) * VALUE_SIZE;
    loader.first = first_visible(tile.position(0));
    loader.stop = tile.position(TOKENS - 1) + 1;
    uint base = loader.first / PAGE_TOKENS * PAGE_TOKENS;
    loader.load(base, 0);

    Left queries[HEAD_SIZE / K];
    UNROLLED (uint number = 0; number < KEY_CHUNKS; number++) {
        for (uint job = lane(); job < M * CHUNK / 8; job += SUBGROUP) {
            uint row = job / (CHUNK / 8), part = job % (CHUNK / 8), vector = tile.row(own + row) * ALL_HEADS + head;
            scratch[own_line(row) + part] = load_uint4(args.vectors, vector * VECTOR_PARTS + number * CHUNK / 8 + part);
        }
        sync_subgroup();
        UNROLLED (uint k = 0; k < CHUNK / K; k++)
            queries[number * CHUNK / K + k] = Left.Load<BY_ROWS>(scratch, own_line(0) + k * K / 8, LINE);
        sync_subgroup();
    }
    Softmax softmax;
    for (uint row = lane(); row < M; row += SUBGROUP) {
        float scale = load_float(args.vectors, 4 * ((tile.row(own + row) * ALL_HEADS + 1) * VECTOR_PARTS - 1));
        fill_line(row, scale * SCALE * 1.4426950409, 0);
    }
    softmax.factors = load_scratch();
    for (uint row = lane(); row < M; row += SUBGROUP) fill_line(row, tile.position(own + row), -1);
    softmax.ages = load_scratch();
    softmax.references = Sum(NO_SCORE);
    softmax.totals = Sum(0.0);
    UNROLLED (uint d = 0; d < VALUE_SIZE / N; d++) softmax.sums[d] = Sum(0.0);

    [loop] for (uint start = base; start < loader.stop; start += PAGE_TOKENS) {
        Sum scores[PAGE_TOKENS / N];
        UNROLLED (uint c = 0; c < PAGE_TOKENS / N; c++) scores[c] = Sum(0.0);
        UNROLLED (uint number = 0; number < KEY_CHUNKS; number++) {
            loader.advance(start, number);
            ALONG_K (uint k = 0; k < CHUNK / K; k++)
                UNROLLED (uint c = 0; c < PAGE_TOKENS / N; c++) {
                    Right keys = Right.Load<BY_ROWS>(chunk, k * K * LINE + c * N / 8, LINE);
                    scores[c] = multiply_add(queries[number * CHUNK / K + k], keys, scores[c]);
                }
        }
        softmax.weigh(scores, start, start + PAGE_TOKENS > tile.position(0) || start < first_visible(loader.stop - 1));
        UNROLLED (uint number = 0; number < VALUE_CHUNKS; number++) {
            loader.advance(start, KEY_CHUNKS + number);
            ALONG_K (uint k = 0; k < PAGE_TOKENS / K; k++) {
                Left weights = Left.Load<BY_ROWS>(scratch, own_line(0) + k * K / 8, LINE);
                UNROLLED (uint d = 0; d < CHUNK / N; d++) {
                    Right values = Right.Load<BY_ROWS>(chunk, k * K * LINE + d * N / 8, LINE);
                    uint index = number * CHUNK / N + d;
                    softmax.sums[index] = multiply_add(weights, values, softmax.sums[index]);
                }
            }
        }
    }

    sync_subgroup();
    Sum totals = along_rows<false>(softmax.totals);
    UNROLLED (uint d = 0; d < VALUE_SIZE / N; d++) {
        (softmax.sums[d] / totals).Store<BY_ROWS>(scratch, own_line(0), LINE);
        sync_subgroup();
        for (uint job = lane(); job < M * N / 4; job += SUBGROUP) {
            uint row = job / (N / 4), quad = job % (N / 4);
            uint first = tile.row(own + row) * OUTPUT_STRIDE + head * HEAD_SIZE + loader.first_dimension + d * N;
            if (own + row < tile.count) store_uint4(args.output, first / 4 + quad, scratch[own_line(row) + quad]);
        }
        sync_subgroup();
    }
}
