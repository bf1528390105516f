// A tile of TILE_ROWS by TILE_ITEMS, in floats or in packed integer dot products.
// Each step stages STEP groups in shared memory; each thread sums THREAD_ROWS by THREAD_ITEMS results.

static const uint ACROSS = TILE_ROWS / THREAD_ROWS, DOWN = TILE_ITEMS / THREAD_ITEMS;
static const uint GROUP_PARTS = UNITS * UNIT_PARTS;

groupshared uint4 weight_tile[STEP * GROUP_PARTS][TILE_ROWS + 1];
groupshared uint4 item_tile[STEP * GROUP_PARTS][TILE_ITEMS + 1];

void stage_weights(uint expert, uint first_row, uint start) {
    UNROLLED (uint round = 0; round < CEILING(TILE_ROWS * STEP, THREADS); round++) {
        uint job = round * THREADS + thread(), row = job / STEP, index = min(start + job % STEP, GROUPS - 1);
        if (row < TILE_ROWS) {
            uint64_t address = weight_row(expert, first_row + row);
            Group group = unpack(fetch(address, index), address, index);
            UNROLLED (uint unit = 0; unit < UNITS; unit++)
                UNROLLED (uint part = 0; part < UNIT_PARTS; part++)
                    weight_tile[job % STEP * GROUP_PARTS + unit * UNIT_PARTS + part][row] =
                        weight_unit(group, index, unit).parts[part];
        }
    }
}

void stage_items(Items items, uint start) {
    UNROLLED (uint round = 0; round < CEILING(TILE_ITEMS * STEP * GROUP_PARTS, THREADS); round++) {
        uint job = round * THREADS + thread();
        uint group = job % STEP, i = job / STEP % TILE_ITEMS, part = job / (STEP * TILE_ITEMS);
        if (part < GROUP_PARTS) {
            uint index = item_vector(items.item(i)) * VECTOR_PARTS + part_index(start + group, 0, part);
            item_tile[group * GROUP_PARTS + part][i] = load_uint4(args.vectors, index);
        }
    }
}

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID) {
    Items items = find_items(workgroup.y + args.first);
    if (items.count == 0) return;
    uint first_row = workgroup.x * TILE_ROWS, across = thread() % ACROSS, down = thread() / ACROSS * THREAD_ITEMS;
    float sums[THREAD_ITEMS][THREAD_ROWS] = {};
    [loop] for (uint start = 0; start < GROUPS; start += STEP) {
        stage_weights(items.expert, first_row, start);
        stage_items(items, start);
        sync();
        if (down < items.count) {
            [unroll(4)] for (uint unit = 0; unit < STEP * UNITS; unit++) {
                Unit weights[THREAD_ROWS];
                UNROLLED (uint r = 0; r < THREAD_ROWS; r++)
                    UNROLLED (uint part = 0; part < UNIT_PARTS; part++)
                        weights[r].parts[part] = weight_tile[unit * UNIT_PARTS + part][r * ACROSS + across];
                UNROLLED (uint i = 0; i < THREAD_ITEMS; i++) {
                    Unit x;
                    UNROLLED (uint part = 0; part < UNIT_PARTS; part++)
                        x.parts[part] = item_tile[unit * UNIT_PARTS + part][down + i];
                    UNROLLED (uint r = 0; r < THREAD_ROWS; r++) sums[i][r] = multiply_add(weights[r], x, sums[i][r]);
                }
            }
        }
        sync();
    }
    UNROLLED (uint i = 0; i < THREAD_ITEMS; i++)
        UNROLLED (uint r = 0; r < THREAD_ROWS; r++) {
            uint row = first_row + r * ACROSS + across;
            if (down + i < items.count && row < ROWS)
                store_float(args.output, item_output(items.item(down + i)) + row, sums[i][r] * expert_scale(items.expert));
        }
}
