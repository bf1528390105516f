// The step's tables, one after another at `args.batch`: rows, spans, and the addresses of pages.

struct Row {
    uint token, position, span;
    uint order;  // the row of the token that has this index when the spans are laid end to end
};

struct Span {
    uint first, length, start, outputs;
    uint64_t slot;
};

Row batch_row(uint row) {
    uint4 fields = load_uint4(args.batch, row);
    return { fields.x, fields.y, fields.z, fields.w };
}

uint64_t as_address(uint2 words) { return uint64_t(words.y) << 32 | words.x; }

Span batch_span(uint index) {
    uint4 fields = load_uint4(args.batch, args.tokens + 2 * index);
    uint2 slot = load_uint2(args.batch, 2 * args.tokens + 4 * index + 2);
    return { fields.x, fields.y, fields.z, fields.w, as_address(slot) };
}

uint64_t page_address(uint pool, uint pools, uint span, uint page) {
    uint index = (page * args.spans + span) * pools + pool;
    return as_address(load_uint2(args.batch, 2 * args.tokens + 4 * args.spans + index));
}

// `count` consecutive tokens of one span, from its token number `offset`.
struct Tile {
    uint index, offset, count;
    Span span;

    // Tokens past the tile's end read as its last.
    uint row(uint i) { return batch_row(span.first + offset + min(i, count - 1)).order; }
    uint position(uint i) { return span.start + offset + min(i, count - 1); }
};

// Cuts each span, or just its tokens that need logits, into tiles of `size`. Past the last, `count` is zero.
Tile find_tile(uint number, uint size, bool outputs_only) {
    if (!outputs_only && args.tokens == args.spans)
        return { number, 0, number < args.spans ? 1 : 0, batch_span(min(number, args.spans - 1)) };
    for (uint index = 0; index < args.spans; index++) {
        Span span = batch_span(index);
        uint length = outputs_only ? span.outputs : span.length;
        if (number * size < length)
            return { index, span.length - length + number * size, min(size, length - number * size), span };
        number -= CEILING(length, size);
    }
    return { 0, 0, 0, batch_span(0) };
}
