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
        factors[2 + side] = group.scales[run] * (CODE_SHIFT - ZERO_POINT) - group.minimums[run];
    }
    result.parts[2] = asuint(factors);
    return result;
}

float multiply_add(Unit weights, Unit x, float sum) {
    float4 factors = asfloat(weights.parts[2]), scale_and_sums = asfloat(x.parts[2]);
    int early = dot_bytes(weights.parts[0], x.parts[0], 0);
    bool offset = HAS_MINIMUM || CODE_SHIFT != ZERO_POINT;
#if RUNS == 1
    sum += factors.x * scale_and_sums.x * dot_bytes(weights.parts[1], x.parts[1], early);
    return offset ? sum + factors.z * (scale_and_sums.y + scale_and_sums.z) : sum;
#else
    sum += scale_and_sums.x * (factors.x * early + factors.y * dot_bytes(weights.parts[1], x.parts[1], 0));
    return offset ? sum + factors.z * scale_and_sums.y + factors.w * scale_and_sums.z : sum;
#endif
}
#else
Unit weight_unit(Group group, uint index, uint unit) { return { { asuint(weight_quad(group, index, unit)) } }; }

float multiply_add(Unit weights, Unit x, float sum) {
    UNROLLED (uint i = 0; i < 4; i++) sum += asfloat(weights.parts[0][i]) * asfloat(x.parts[0][i]);
    return sum;
}
#endif
