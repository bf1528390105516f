// What generated expressions call.

float4 sigmoid(float4 x) { return 1 / (1 + exp(min(-x, 87.0))); }
float4 silu(float4 x) { return x * sigmoid(x); }
float4 gelu(float4 x) { return x * sigmoid(1.5957691216 * (x + 0.044715 * x * x * x)); }

// Some drivers' own tanh is NaN for large arguments.
float4 bounded_tanh(float4 x) { return tanh(clamp(x, -20.0, 20.0)); }

// Vulkan bounds the logarithm's absolute error near 1, not its relative error, so small results take the series.
float4 softplus(float4 x) {
    float4 small = exp(-abs(x));
    return max(x, 0.0) + select(small < 0.01, small * (1 - small * (0.5 - small / 3)), log(1 + small));
}

// `turns` counts 2^-32 of a circle for each position. Integer overflow drops the whole circles exactly.
float4 rotate(float4 x, float4 partner, uint4 turns, uint position) {
    float4 angle = float4(int4(turns * position)) * (6.283185307179586 / 4294967296.0);
    return x * cos(angle) + partner * sin(angle);
}

// Declares `name`, the factor for each of a row's RUNS runs of SIZE values, and `find_name(row)`, which fills it.
// `quad` gives the four values from column `c`. A run is summed by a subgroup, or by all threads if it is the only one.
#define NORM_FACTORS(name, quad, RUNS, SIZE, EPSILON) \
    groupshared float name[RUNS]; \
    void find_##name(uint row) { \
        static const uint TEAM = RUNS == 1 ? THREADS : SUBGROUP; \
        float sums[CEILING(RUNS, THREADS / TEAM)] = {}; \
        UNROLLED (uint round = 0; round < CEILING(RUNS, THREADS / TEAM); round++) \
            UNROLLED (uint turn = 0; turn < CEILING(SIZE, 4 * TEAM); turn++) { \
                uint run = min((round * THREADS + thread()) / TEAM, RUNS - 1); \
                uint offset = 4 * (turn * TEAM + thread() % TEAM), c = run * SIZE + min(offset, (SIZE - 1) / 4 * 4); \
                float4 values = select(offset + uint4(0, 1, 2, 3) < SIZE, quad, 0.0); \
                sums[round] += sum_of(values * values); \
            } \
        UNROLLED (uint round = 0; round < CEILING(RUNS, THREADS / TEAM); round++) { \
            float sum = RUNS == 1 ? workgroup_reduce<false>(sums[round]) : lanes_sum<SUBGROUP>(sums[round]); \
            uint run = (round * THREADS + thread()) / TEAM; \
            if (thread() % TEAM == 0 && run < RUNS) name[run] = rsqrt(sum / SIZE + EPSILON); \
        } \
        sync(); \
    }
