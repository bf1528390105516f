// Sorts a batch's picks by expert into `groups`, and lists tiles of (expert, first, count) that cover them.
// The order within an expert varies from run to run; no result depends on it.

groupshared uint counts[EXPERTS];
groupshared uint tile_total;

uint expert_of(uint item) { return load_uint(args.route, item / USED * ROUTE_STRIDE + item % USED); }

[numthreads(THREADS, 1, 1)]
void main() {
    static const uint ROUNDS = CEILING(EXPERTS, THREADS);
    uint items = args.rows * USED;
    for (uint expert = thread(); expert < EXPERTS; expert += THREADS) counts[expert] = 0;
    sync();
    [unroll(8)] for (uint item = thread(); item < items; item += THREADS) InterlockedAdd(counts[expert_of(item)], 1);
    sync();

    uint firsts[ROUNDS];
    UNROLLED (uint round = 0; round < ROUNDS; round++) {
        uint expert = round * THREADS + thread(), first = 0, tile = 0;
        if (expert < EXPERTS) {
            for (uint earlier = 0; earlier < expert; earlier++) {
                first += counts[earlier];
                tile += CEILING(counts[earlier], TILE_ITEMS);
            }
            for (uint done = 0; done < counts[expert]; done += TILE_ITEMS)
                store_uint4(args.tiles, tile++, uint4(expert, first + done, min(TILE_ITEMS, counts[expert] - done), 0));
            if (expert == EXPERTS - 1) tile_total = tile;
        }
        firsts[round] = first;
    }
    sync();
    UNROLLED (uint round = 0; round < ROUNDS; round++)
        if (round * THREADS + thread() < EXPERTS) counts[round * THREADS + thread()] = firsts[round];
    for (uint tile = tile_total + thread(); tile < items / TILE_ITEMS + min(EXPERTS, items); tile += THREADS)
        store_uint4(args.tiles, tile, 0);
    sync();
    [unroll(8)] for (uint item = thread(); item < items; item += THREADS) {
        uint place;
        InterlockedAdd(counts[expert_of(item)], 1, place);
        store_uint(args.groups, place, item);
    }
}
