// One subgroup picks a token's USED best experts, one after another.

static const uint ROUNDS = CEILING(EXPERTS, 4 * SUBGROUP);
static const uint TAKEN = 0;

groupshared float picked_logits[USED];

// Integers in the order of the floats. They order NaN too, so the picks are valid whatever the logits are.
uint4 sort_keys(float4 logits) {
    uint4 bits = select(logits == 0, 0, asuint(logits));
    return max(select(bits >= 0x80000000, ~bits, bits | 0x80000000), TAKEN + 1);
}

float logit_of(uint key) { return asfloat(key >= 0x80000000 ? key & 0x7FFFFFFF : ~key); }
uint4 experts_of(uint round) { return 4 * (round * SUBGROUP + lane()) + uint4(0, 1, 2, 3); }

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID) {
    uint row = workgroup.y + args.first;
    prepare(row);
    uint4 keys[ROUNDS];
    UNROLLED (uint round = 0; round < ROUNDS; round++) {
        float4 logits = read_input(row, min(experts_of(round).x, (EXPERTS - 1) / 4 * 4));
        keys[round] = select(experts_of(round) < EXPERTS, sort_keys(logits), TAKEN);
    }
    [loop] for (uint rank = 0; rank < USED; rank++) {
        uint4 tops = TAKEN, firsts = EXPERTS;
        UNROLLED (uint round = 0; round < ROUNDS; round++) tops = max(tops, keys[round]);
        uint top = WaveActiveMax(max(max(tops.x, tops.y), max(tops.z, tops.w)));
        UNROLLED (uint round = 0; round < ROUNDS; round++)
            firsts = min(firsts, select(keys[round] == top, experts_of(round), EXPERTS));
        uint expert = WaveActiveMin(min(min(firsts.x, firsts.y), min(firsts.z, firsts.w)));
        UNROLLED (uint round = 0; round < ROUNDS; round++)
            keys[round] = select(experts_of(round) == expert, TAKEN, keys[round]);
        if (lane() == 0) {
            store_uint(args.output, row * OUTPUT_STRIDE + rank, expert);
            picked_logits[rank] = logit_of(top);
        }
    }
    sync();
    float total = 0;
    for (uint rank = lane(); rank < USED; rank += SUBGROUP) total += exp(picked_logits[rank] - picked_logits[0]);
    total = lanes_sum<SUBGROUP>(total);
    for (uint rank = lane(); rank < USED; rank += SUBGROUP) {
        float share = exp(picked_logits[rank] - picked_logits[0]) / total;
        store_float(args.output, row * OUTPUT_STRIDE + USED + rank, share);
    }
}
