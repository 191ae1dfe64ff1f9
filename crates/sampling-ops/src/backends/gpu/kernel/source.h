// Reading the caller's memory, eight logits at a time.

// The dtypes of a row, and then those that only a table can have, numbered as in `dtype_code` of `view.rs`. BITS is a
// bitmask in the scratch.
enum { F32, BF16, F16, U8, U32, I64, BITS };

// The offsets of a view's words. A view names one row and its summary, and `view.rs` explains each word.
enum { ADDRESS_LOW, ADDRESS_HIGH, DTYPE, FIRST_ID, END_ID, SUMMARY, DETAIL, TEMPERATURE, EDITS_LENGTH, FORESEEN_LENGTH, VIEW_WORDS };

enum { OCTET = 8 };

// The buffers of a launch. `tensors` is whatever the platform needs to turn an address into a pointer.
struct Memory {
    GLOBAL const u32 *words;
    GLOBAL float *scratch;
    Tensors tensors;
};

// Returns the address that is in the first two of `words`.
FN u64 address_in(GLOBAL const u32 *words) { return (u64)words[ADDRESS_HIGH] << 32 | words[ADDRESS_LOW]; }

// A row in the caller's memory. It holds the tokens from `first` up to `end`, and `start` is the address of token
// `first`. That token is 0, except in a shard that starts in the middle of a block.
struct Source {
    GLOBAL const u8 *start;
    u32 dtype;
    u32 first;
    u32 end;
    // Whether each octet starts at a multiple of 16 bytes.
    bool is_aligned;
};

// The logits of eight tokens, of which the first has an id that is a multiple of eight. A token that is not in the
// source, or that has been removed, is GONE.
struct Octet {
    float logits[OCTET];
};

// Runs the body for each `place` of an octet.
#define FOR_EIGHT UNROLLED for (u32 place = 0; place < OCTET; place++)

FN u32 bytes_of(u32 dtype) { return dtype == F32 ? 4u : 2u; }
FN u32 blocks_of(u32 tokens) { return (tokens + BLOCK - 1u) / BLOCK; }
FN GLOBAL const u8 *address_of(Source source, u32 id) {
    return source.start + ((int)id - (int)source.first) * (int)bytes_of(source.dtype);
}

FN Source source_at(Memory memory, u64 address, u32 dtype, u32 first, u32 end) {
    Source source = {locate(memory.tensors, address), dtype, first, end, ((u32)address - first * bytes_of(dtype)) % 16u == 0u};
    return source;
}

// Returns the row that a view names.
FN Source source_of(Memory memory, GLOBAL const u32 *view) {
    return source_at(memory, address_in(view), view[DTYPE], view[FIRST_ID], view[END_ID]);
}

// Loads one token's logit, or returns GONE if the token is not in the source.
FN float load_logit(Source source, u32 id) {
    bool is_there = id - source.first < source.end - source.first;
    COUNT_LOADS(is_there);
    // At most one of the two loads runs, and neither needs a branch.
    u32 at = id - source.first;
    float wide = (is_there & (source.dtype == F32)) ? ((GLOBAL const float *)source.start)[at] : GONE;
    u16 bits = (is_there & (source.dtype != F32)) ? ((GLOBAL const u16 *)source.start)[at] : (u16)0u;
    float as_bf16 = float_from_bits((u32)bits << 16), as_f16 = float_from_half(bits);
    return (!is_there | (source.dtype == F32)) ? wide : source.dtype == BF16 ? as_bf16 : as_f16;
}

// Returns `octet.logits[wanted]`. An index that is not a constant would move the octet from registers to memory, so
// the logit is selected by masks, which a compiler does not turn back into an index.
FN float pick(Octet octet, u32 wanted) {
    u32 bits = 0;
    FOR_EIGHT bits |= bits_of(octet.logits[place]) & (0u - (1u << wanted >> place & 1u));
    return float_from_bits(bits);
}

// Drops the octet's first logit, and appends `last`. A rolled loop can reach all eight logits this way, with only
// constant indices.
FN void rotate(THREAD Octet &octet, float last) {
    FOR_EIGHT octet.logits[place] = place + 1u < OCTET ? octet.logits[(place + 1u) % OCTET] : last;
}

FN float highest_of(Octet octet) {
    float highest = GONE;
    FOR_EIGHT highest = larger(octet.logits[place], highest);
    return highest;
}

// Returns one of the four words of a 16-byte load.
FN u32 word_of(uint4 chunk, u32 index) {
    u32 low = (index & 1u) == 0u ? chunk.x : chunk.y, high = (index & 1u) == 0u ? chunk.z : chunk.w;
    return (index & 2u) == 0u ? low : high;
}

// Loads COUNT octets that start STRIDE tokens apart, from token `first` on, and converts them to floats.
//
// Aligned octets that are wholly inside the source are read 16 bytes at a time. Any others are read one logit at a
// time, with the same result. Every such choice is made outside the loops, so that all the loads are in flight
// together.
template <u32 COUNT, u32 STRIDE> FN void load_octets(Source source, u32 first, THREAD Octet *octets) {
#define FOR_OCTETS UNROLLED for (u32 turn = 0, ahead = 0; turn < COUNT; turn++, ahead += STRIDE)
    GLOBAL const u8 *start = address_of(source, first);
    // `lowest` and `end` are the source's bounds, counted from `first`.
    int lowest = (int)source.first - (int)first, end = (int)source.end - (int)first;
    bool is_whole = source.is_aligned && lowest <= 0 && end >= (int)((COUNT - 1u) * STRIDE + OCTET);
    if (is_whole && source.dtype == F32) {
        FOR_OCTETS {
            uint4 low = load_chunk(start + 4u * ahead), high = load_chunk(start + 4u * ahead + 16u);
            FOR_EIGHT octets[turn].logits[place] = float_from_bits(word_of(place < 4u ? low : high, place % 4u));
        }
        COUNT_LOADS(COUNT * OCTET);
        return;
    }

    // A 16-bit row is first loaded into `pairs`, with two logits in each word, and is widened afterwards.
    u32 pairs[COUNT][OCTET / 2];
    if (is_whole) {
        FOR_OCTETS {
            uint4 chunk = load_chunk(start + 2u * ahead);
            FOR_EIGHT pairs[turn][place / 2u] = word_of(chunk, place / 2u);
        }
        COUNT_LOADS(COUNT * OCTET);
    } else if (source.dtype == F32) {
        FOR_OCTETS FOR_EIGHT {
            bool is_there = (int)(ahead + place) >= lowest && (int)(ahead + place) < end;
            octets[turn].logits[place] = is_there ? ((GLOBAL const float *)start)[ahead + place] : GONE;
            COUNT_LOADS(is_there);
        }
        return;
    } else {
        // These are the bits of -infinity in bf16 and in f16.
        u32 gone = source.dtype == BF16 ? 0xff80u : 0xfc00u;
        FOR_OCTETS FOR_EIGHT {
            bool is_there = (int)(ahead + place) >= lowest && (int)(ahead + place) < end;
            u32 bits = is_there ? (u32)((GLOBAL const u16 *)start)[ahead + place] : gone;
            pairs[turn][place / 2u] = place % 2u == 0u ? bits : pairs[turn][place / 2u] | bits << 16;
            COUNT_LOADS(is_there);
        }
    }
    if (source.dtype == BF16) {
        FOR_OCTETS FOR_EIGHT {
            u32 pair = pairs[turn][place / 2u];
            octets[turn].logits[place] = float_from_bits(place % 2u == 0u ? pair << 16 : pair & 0xffff0000u);
        }
    } else {
        FOR_OCTETS FOR_EIGHT octets[turn].logits[place] = float_from_half((u16)(pairs[turn][place / 2u] >> place % 2u * 16u));
    }
#undef FOR_OCTETS
}

// Loads the octet that starts at token `first`. No change is applied.
OUTLINED Octet load_octet(Source source, u32 first) {
    Octet octet;
    load_octets<1, 0>(source, first, &octet);
    return octet;
}

// The bytes that a cache fetches together.
enum { LINE_BYTES = 128 };

// Asks for `length` words to be brought into the cache, so that later loads need not each wait for memory in turn.
// Thread number `index` asks for one line, so only as many lines are fetched as the group has threads.
FN void prefetch_words(GLOBAL const u32 *words, u32 length, u32 index) {
    u32 at = index * (LINE_BYTES / 4u);
    if (at < length + LINE_BYTES / 4u) prefetch((GLOBAL const u8 *)(words + (at < length ? at : length - 1u)));
}
