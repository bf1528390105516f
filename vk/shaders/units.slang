// A unit is the least of a group that can be multiplied alone: all of it in bytes, or four values in floats.

#if ENCODING == BYTES
static const uint UNITS = 1, UNIT_PARTS = 3;
#else
static const uint UNITS = 8, UNIT_PARTS = 1;
#endif

struct Unit { uint4 parts[UNIT_PARTS]; };

// Where a vector keeps part `part` of unit `unit` of a group.
uint part_index(uint group, uint unit, uint part) { return (unit * UNIT_PARTS + part) * PADDED_GROUPS + group; }

#if ENCODING == BYTES
// Codes are moved to the signed range if need be, since not every device multiplies mixed signs quickly.
static const int CODE_SHIFT = LARGEST_CODE > 127 ? 128 : 0;

Unit weight_unit(Group group, uint index, uint unit) {
    Unit result;
    float4 factors;
    UNROLLED (uint side = 0; side < 2; side++) {
        UNROLLED (uint i = 0; i < 4; i++) result.parts[side][i] = group.codes[4 * side + i] ^ CODE_SHIFT * 0x01010101u;
        uint run = side * RUNS / 2;
        factors[side] = group.scales[run];
        float shift = CODE_SHIFT - ZERO_POINT;
        factors[2 + side] = shift != 0 ? fma(group.scales[run], shift, -group.minimums[run]) : -group.minimums[run];
    }
    result.parts[2] = asuint(factors);
    return result;
}

float multiply_add(Unit weights, Unit x, float sum) {
    float4 factors = asfloat(weights.parts[2]), scale_and_sums = asfloat(x.parts[2]);
    int early = dot_bytes(weights.parts[0], x.parts[0], 0);
    bool offset = HAS_MINIMUM || CODE_SHIFT != ZERO_POINT;
#if RUNS == 1
    sum = fma(factors.x * scale_and_sums.x, float(dot_bytes(weights.parts[1], x.parts[1], early)), sum);
    return offset ? fma(factors.z, scale_and_sums.y + scale_and_sums.z, sum) : sum;
#else
    float late = factors.y * dot_bytes(weights.parts[1], x.parts[1], 0);
    sum = fma(scale_and_sums.x, fma(factors.x, float(early), late), sum);
    return offset ? fma(factors.z, scale_and_sums.y, fma(factors.w, scale_and_sums.z, sum)) : sum;
#endif
}
#else
Unit weight_unit(Group group, uint index, uint unit) { return { { asuint(weight_quad(group, index, unit)) } }; }

float multiply_add(Unit weights, Unit x, float sum) {
    UNROLLED (uint i = 0; i < 4; i++) sum = fma(asfloat(weights.parts[0][i]), asfloat(x.parts[0][i]), sum);
    return sum;
}
#endif
